"""Data-parallel steps over MPI."""
