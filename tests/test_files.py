"""Damaged files, odd targets, killed writers, scarce memory, and state that is taken over from elsewhere."""

import json
import os
import signal
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from test_checkpoints import edited_header, with_metadata

from fusestep import optim
from fusestep.optim import compat
from fusestep.optim.checkpoint import file as checkpoint
from support.processes import python


@pytest.fixture
def saved(tmp_path):
    opt = optim.Adam(state_dtype="bfloat16")
    opt.step({"w": np.ones((2, 2), "f2")}, {"w": np.ones((2, 2))})
    opt.save(file := tmp_path / "opt")
    return file


@pytest.mark.integration
def test_every_flipped_bit_is_noticed(saved):
    content = saved.read_bytes()
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot load"):
            optim.load(saved)


def test_an_edit_is_noticed_but_a_faithful_copy_is_not(saved):
    def without_eps(header):
        config = json.loads(header["__metadata__"]["config"])
        del config["options"]["eps"]
        header["__metadata__"]["config"] = json.dumps(config)

    with safetensors.safe_open(saved, "np") as opened:
        safetensors.numpy.save_file(
            {k: opened.get_tensor(k) for k in opened.offset_keys()},
            saved.with_name("copy"),
            opened.metadata(),
        )
    assert optim.load(saved.with_name("copy")).steps == 1
    content = saved.read_bytes()
    for edited, cause in (
        (edited_header(content, without_eps), "checksum"),
        (with_metadata(version="1")(content), "checksum"),
        (with_metadata(requires='["holograms"]')(content), "holograms.*newer"),
    ):
        saved.write_bytes(edited)
        with pytest.raises(ValueError, match=cause):
            optim.load(saved)


@pytest.mark.parametrize("target", ["fifo", "link", "loop", "run/", "folder", "file/"])
@pytest.mark.posix("FIFOs and links")
def test_only_a_regular_file_is_replaced(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    os.symlink("fifo", "link")
    os.symlink("loop", "loop")
    os.mkdir("folder")
    (tmp_path / "file").touch()
    before = {name: os.lstat(name) for name in os.listdir()}
    for call in (optim.Adam().save, optim.load):
        with pytest.raises(OSError, match=target.rstrip("/")):
            call(target)
    assert {name: os.lstat(name)[:7] for name in os.listdir()} == {
        name: own[:7] for name, own in before.items()
    }


@pytest.mark.posix("SIGKILL")
def test_killed_saves_leave_at_most_one_file(tmp_path):
    code = """
        import os, sys
        os.fsync = lambda file: os.kill(os.getpid(), 9)
        optim.Adam().save(sys.argv[1])
    """
    for number in range(4):
        python(code, f"opt{number}", cwd=tmp_path, status=-signal.SIGKILL)
        assert len(os.listdir(tmp_path)) == 1
    optim.Adam().save(tmp_path / "opt")
    assert os.listdir(tmp_path) == ["opt"]


def test_a_save_spares_one_that_is_under_way(tmp_path, monkeypatch):
    def save_another(descriptor):
        monkeypatch.undo()
        optim.SGD().save(tmp_path / "other")

    monkeypatch.setattr(os, "fsync", save_another)
    optim.Adam().save(tmp_path / "opt")
    assert (
        sorted(os.listdir(tmp_path)) == ["opt", "other"] and type(optim.load(tmp_path / "opt")) is optim.Adam
    )


def peak_of(action):
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    action()
    return tracemalloc.get_traced_memory()[1] - before


def test_state_in_another_order_is_copied_an_array_at_a_time(tmp_path):
    params, grads = ([np.ones((500, 500), "f4", order="F") for _ in range(8)] for _ in range(2))
    (opt := optim.Adam()).step(params, grads)
    tracemalloc.start()
    try:
        assert peak_of(lambda: opt.save(tmp_path / "opt")) < 1.5e6
        loaded = optim.load(tmp_path / "opt")
        assert peak_of(lambda: loaded.step(params, grads)) < 2.5e6
    finally:
        tracemalloc.stop()
    assert loaded.state["7"]["exp_avg"].flags.f_contiguous and loaded.steps == 2


@pytest.mark.parametrize("spare", [20, 100])
@pytest.mark.posix("resource limits")
def test_too_little_memory_is_a_memory_error(tmp_path, spare):
    code = f"""
        import re, resource, safetensors
        opt = optim.SGD(momentum=0.5)
        opt.state = {{str(k): {{"momentum_buffer": np.zeros(2**22)}} for k in range(4)}}
        opt.save("opt")
        used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_AS, (used + {spare} * 2**20, -1))
        try:
            optim.load("opt")
        except MemoryError:
            print("refused")
    """
    assert python(code, cwd=tmp_path).strip() == "refused"


@pytest.mark.parametrize("order", ["C", "F"])
def test_state_can_live_in_files(tmp_path, rng, order):
    start, grad = np.array(rng.normal(size=(2, 30, 20)), "f4", order=order)
    mapped, plain, params = optim.Adam(), optim.Adam(), [start.copy(order), start.copy(order)]
    slots = ("exp_avg", "exp_avg_sq")
    mapped.state = {"0": {slot: np.memmap(tmp_path / slot, "f4", "w+", shape=start.shape) for slot in slots}}
    for _ in range(3):
        for opt, param in zip((mapped, plain), params, strict=True):
            opt.step(param, grad)
    mapped.save(tmp_path / "opt")
    np.testing.assert_equal(optim.load(tmp_path / "opt").state_dict(), plain.state_dict())
    assert (params[0] == params[1]).all()
    assert (np.fromfile(tmp_path / "exp_avg", "f4") == plain.state["0"]["exp_avg"].ravel()).all()


def test_options_that_were_set_during_a_run_come_with_its_state_dict(tmp_path):
    opt, resumed = optim.SGD(0.1), optim.SGD(0.5)
    resumed.load_state_dict(opt.state_dict())
    assert resumed.lr == 0.5
    opt.lr, opt.momentum, opt.nesterov = optim.schedules.linear(0.01, 9), 0.5, True
    opt.groups = {"0": {"lr_scale": 2}}
    resumed.load_state_dict(opt.state_dict())
    assert resumed.get_config() == opt.get_config()
    opt.save(tmp_path / "opt")
    assert optim.load(tmp_path / "opt", lr=3).lr == 3
    opt.lr = lambda step: 0.25
    with pytest.raises(ValueError, match="lr was the function .* set opt.lr to it before loading"):
        resumed.load_state_dict(opt.state_dict())
    resumed.lr = lambda step: 0.25
    resumed.load_state_dict(opt.state_dict())


def test_the_options_that_were_set_on_a_partition_and_its_parts_come_too():
    opt, resumed = (optim.Partition({"*": optim.SGD(0.1), "inf": optim.Adam()}) for _ in range(2))
    opt.parts["inf"].lr, opt.clip_norm = 0.5, 2
    resumed.load_state_dict(opt.state_dict())
    assert (resumed.parts["*"].lr, resumed.parts["inf"].lr, resumed.clip_norm) == (0.1, 0.5, 2)
    assert optim.from_config(opt.get_config()).parts["inf"].lr == 0.5


def test_torchs_saved_names_say_whose_state_is_whose():
    torch = pytest.importorskip("torch")
    named = [(name, torch.nn.Parameter(torch.zeros(1))) for name in ("net.b", "net.a")]
    for grad, (_, param) in enumerate(named, 1):
        param.grad = torch.full((1,), float(grad))
    (theirs := torch.optim.SGD(named, momentum=0.5)).step()

    def loaded(paths):
        compat.load_state(opt := optim.SGD(momentum=0.5), "torch", theirs.state_dict(), paths)
        return {path: slots["momentum_buffer"].item() for path, slots in opt.state.items()}

    assert loaded(None) == loaded(["net.b", "net.a"]) == {"net.b": 1, "net.a": 2}
    assert loaded(["x", "y"]) == loaded({"net.a": "y", 0: "x"}) == {"x": 1, "y": 2}
    for paths in (["net.a", "net.b"], ["net/a", "net/b"], {0: "net.a", 1: "other"}):
        with pytest.raises(ValueError, match="gives the state of 'net.b' to 'net.a'.*param_names"):
            loaded(paths)


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float64")])
def test_slots_of_different_dtypes_load_without_loss(dtypes):
    torch = pytest.importorskip("torch")
    slots = {
        slot: torch.full((2,), 0.1, dtype=getattr(torch, dtype))
        for slot, dtype in zip(("exp_avg", "exp_avg_sq"), dtypes, strict=True)
    }
    compat.load_state(opt := optim.Adam(), "torch", {"state": {0: {"step": 3, **slots}}})
    assert all(opt.state["0"][slot].tolist() == tensor.tolist() for slot, tensor in slots.items())
    assert opt.step(np.ones(2, "f4"), np.ones(2, "f4")).applied and opt.steps == 4


def test_a_header_too_long_to_load_replaces_nothing(tmp_path, monkeypatch):
    opt, table = optim.SGD(accumulate=2), np.zeros((1000, 1))
    opt.save(file := tmp_path / "opt")
    opt.step(table, optim.Rows(range(1000), np.ones((1000, 1))))
    monkeypatch.setattr(checkpoint, "_LONGEST_HEADER", 4000)
    with pytest.raises(ValueError, match="save after the step that applies them"):
        opt.save(file)
    assert not optim.load(file).state_dict()["state"]
