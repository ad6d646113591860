"""Data-parallel training: mpiexec -n 2 python examples/train_digits_mpi.py"""

import digits
from mpi4py import MPI
from threadpoolctl import threadpool_limits

from fusestep import kernels, optim

comm = MPI.COMM_WORLD
train_x, train_y, test_x, test_y = digits.load()
params = digits.initial_params()  # The same on every rank.

opt = optim.Sharded(optim.AdamW(3e-3, clip_norm=1.0), comm)
threadpool_limits(kernels.get_num_threads())  # BLAS keeps to this rank's share of the cores too.
for epoch in range(15):
    for images, labels in digits.batches(train_x, train_y, epoch, size=96):
        own = slice(comm.rank, None, comm.size)
        opt.step(params, digits.gradients(params, images[own], labels[own]))

held = comm.gather(sum(array.nbytes for slots in opt.state.values() for array in slots.values()))
if comm.rank == 0:
    print(f"test accuracy {digits.accuracy(params, test_x, test_y):.1%}; bytes of state on each rank: {held}")
