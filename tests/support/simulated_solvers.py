"""LAPACK in place of the cuSOLVER routines that the simulated CUDA runtime of `cupy_on_cpu` lacks."""

import numpy as np
from cuda_libraries import cusolver, matrix, vector


def compute_eigenvalues(_handle, _params, _job, _triangle, order, _dtype, a, stride, _w_dtype, w, *_):
    vector(w, order, "f8")[:] = np.linalg.eigvalsh(matrix(a, order, order, stride))


def compute_singular_values(_handle, _job_u, _job_vt, row_count, column_count, a, stride, s, *_):
    vector(s, column_count, "f8")[:] = np.linalg.svdvals(matrix(a, row_count, column_count, stride))


def register_solvers():
    cusolver.createParams = cusolver.destroyParams = lambda *_: 0
    cusolver.xsyevd_bufferSize = lambda *_: (8, 8)
    cusolver.xsyevd, cusolver.dgesvd = compute_eigenvalues, compute_singular_values
