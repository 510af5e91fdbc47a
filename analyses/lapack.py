"""The BLAS and LAPACK routines that take most of a fit's time, called without the GIL.

`scipy.linalg` holds the GIL while they run, so threads would take turns, and `numpy.linalg` computes float32
in float64. These are scipy's own routines, through the function pointers that it exports for Cython.
A symmetric matrix is C-contiguous, and only its upper triangle is written or read.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack

Array = NDArray[Any]
_BLAS = ("syrk", "symv", "trsv")


@cache
def _routine(name: str) -> tuple[Any, Any]:
    """The function, and the type of its integers."""
    capsule = (cython_blas if name[1:] in _BLAS else cython_lapack).__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    signature = get_name(capsule)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (signature.count(b",") + 1))
    return prototype(get_pointer(capsule, signature)), ctypes.c_int64 if b"64" in signature else ctypes.c_int


def _call(name: str, like: Array, *arguments: Array | int | float | bytes) -> None:
    is_single = like.itemsize == 4
    function, integer = _routine("ds"[is_single] + name)
    scalars = {int: integer, float: ctypes.c_float if is_single else ctypes.c_double}
    passed = [
        a.ctypes.data
        if isinstance(a, np.ndarray)
        else a
        if isinstance(a, bytes)
        else ctypes.byref(scalars[type(a)](a))
        for a in arguments
    ]
    info = integer(0)
    function(*passed, *(() if name in _BLAS else (ctypes.byref(info),)))
    if info.value:
        raise LinAlgError(f"{name} failed with code {info.value}")


def gram(matrix: Array, of_rows: bool) -> Array:
    """`matrix @ matrix.T` or `matrix.T @ matrix`."""
    matrix = np.ascontiguousarray(matrix)
    size, inner = matrix.shape if of_rows else matrix.shape[::-1]
    product = np.zeros((size, size), dtype=matrix.dtype)
    _call(
        "syrk",
        matrix,
        b"L",
        b"T" if of_rows else b"N",
        size,
        inner,
        1.0,
        matrix,
        matrix.shape[1],
        0.0,
        product,
        size,
    )
    return product


def symmetric_dot(matrix: Array, vector: Array) -> Array:
    size, product = len(matrix), np.zeros(len(matrix), dtype=matrix.dtype)
    _call(
        "symv",
        matrix,
        b"L",
        size,
        1.0,
        matrix,
        size,
        np.array(vector, dtype=matrix.dtype),
        1,
        0.0,
        product,
        1,
    )
    return product.astype(np.float64)


class Cholesky:
    """Factors a symmetric matrix in place. Raises LinAlgError unless it is positive definite."""

    def __init__(self, matrix: Array) -> None:
        self._factor = np.ascontiguousarray(matrix)
        _call("potrf", matrix, b"L", len(matrix), self._factor, len(matrix))

    def solve(self, vector: Array) -> Array:
        size, solution = len(self._factor), np.array(vector, dtype=self._factor.dtype)
        for transposed in (b"N", b"T"):
            _call("trsv", solution, b"L", transposed, b"N", size, self._factor, size, solution, 1)
        return solution.astype(np.float64)


def top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest eigenvalues, falling, and (size, count) eigenvectors. The matrix is overwritten.

    Divide and conquer on the tridiagonal form, after which only the wanted vectors are transformed back.
    """
    matrix, size = np.ascontiguousarray(matrix), len(matrix)
    values, beside, reflectors = (np.zeros(size, dtype=matrix.dtype) for _ in range(3))
    vectors = np.empty_like(matrix)  # LAPACK's columns are these rows
    work = np.empty(size * size + 128 * size + 8192, dtype=matrix.dtype)
    integers = np.empty(5 * size + 3, dtype=np.int64)
    _call("sytrd", matrix, b"L", size, matrix, size, values, beside, reflectors, work, len(work))
    _call(
        "stedc", matrix, b"I", size, values, beside, vectors, size, work, len(work), integers, len(integers)
    )
    top = vectors[: -count - 1 : -1].copy()
    _call(
        "ormtr",
        matrix,
        b"L",
        b"L",
        b"N",
        size,
        len(top),
        matrix,
        size,
        reflectors,
        top,
        size,
        work,
        len(work),
    )
    return values[: -count - 1 : -1].astype(np.float64), top.T
