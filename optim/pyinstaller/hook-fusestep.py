"""Tells PyInstaller what an app needs of fusestep, beyond what its imports show."""

from PyInstaller.utils.hooks import copy_metadata

module_collection_mode = "py"  # Routines are compiled from their source.
hiddenimports = ["fusestep.kernels", "fusestep.optim", "ml_dtypes"]  # These are imported by name.
datas = copy_metadata("fusestep")  # This has `__version__`.
