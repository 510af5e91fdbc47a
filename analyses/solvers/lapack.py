"""The BLAS and LAPACK routines that take most of a fit's time, called without the GIL.

`scipy.linalg` holds the GIL while they run, so threads would take turns, and `numpy.linalg` computes float32
in float64. These are scipy's own routines, through the function pointers that it exports for Cython.
A symmetric matrix is C-contiguous, and only its upper triangle is written or read.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg import cython_blas, cython_lapack, eigh_tridiagonal

from analyses.utils.arrays import Array

_BLAS = ("syrk", "symv", "trsv")
_BRIEF_SIDE = 400  # a triangular solve up to this size takes less time than handing the GIL over


@cache
def _routine(name: str, holds_gil: bool = False) -> tuple[Any, Any]:
    """The function, and the type of its integers."""
    capsule = (cython_blas if name[1:] in _BLAS else cython_lapack).__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    signature = get_name(capsule)
    kind = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    prototype = kind(None, *[ctypes.c_void_p] * (signature.count(b",") + 1))
    return prototype(get_pointer(capsule, signature)), ctypes.c_int64 if b"64" in signature else ctypes.c_int


def _prepared(
    name: str, like: Array, arguments: Sequence[Any], holds_gil: bool = False
) -> tuple[Any, Any, Any]:
    """The function, its arguments as pointers, and the type of its integers. The arrays must outlive the pointers."""
    is_single = like.itemsize == 4
    function, integer = _routine("ds"[is_single] + name, holds_gil)
    scalars = {int: integer, float: ctypes.c_float if is_single else ctypes.c_double}
    passed = [
        a.ctypes.data
        if isinstance(a, np.ndarray)
        else a
        if isinstance(a, bytes)
        else ctypes.byref(scalars[type(a)](a))
        for a in arguments
    ]
    return function, passed, integer


def _call(name: str, like: Array, *arguments: Array | int | float | bytes) -> None:
    function, passed, integer = _prepared(name, like, arguments)
    info = integer(0)
    function(*passed, *(() if name in _BLAS else (ctypes.byref(info),)))
    if info.value:
        raise LinAlgError(f"{name} failed with code {info.value}")


def gram(matrix: Array, of_rows: bool) -> Array:
    """`matrix @ matrix.T` or `matrix.T @ matrix`."""
    matrix = np.ascontiguousarray(matrix)
    size, inner = matrix.shape if of_rows else matrix.shape[::-1]
    product = np.zeros((size, size), dtype=matrix.dtype)
    transposed = b"T" if of_rows else b"N"
    _call("syrk", matrix, b"L", transposed, size, inner, 1.0, matrix, matrix.shape[1], 0.0, product, size)
    return product


def symmetric_dot(matrix: Array, vector: Array) -> Array:
    size, product = len(matrix), np.zeros(len(matrix), dtype=matrix.dtype)
    _call("symv", matrix, b"L", size, 1.0, matrix, size, vector.astype(matrix.dtype), 1, 0.0, product, 1)
    return product.astype(np.float64)


class Cholesky:
    """Factors a symmetric matrix in place. Raises LinAlgError unless it is positive definite."""

    def __init__(self, matrix: Array) -> None:
        self._factor = np.ascontiguousarray(matrix)
        _call("potrf", matrix, b"L", len(matrix), self._factor, len(matrix))
        size, self._vector = len(matrix), np.empty(len(matrix), dtype=matrix.dtype)
        self._trsv, self._arguments, _ = _prepared(
            "trsv", matrix, (b"N", size, self._factor, size, self._vector, 1), size <= _BRIEF_SIDE
        )

    def solve(self, vector: Array) -> Array:
        """For one thread at a time."""
        self._vector[:] = vector
        self._trsv(b"L", b"N", *self._arguments)
        self._trsv(b"L", b"T", *self._arguments)
        return self._vector.astype(np.float64)

    def solve_columns(self, columns: Array) -> Array:
        size, solutions = len(self._factor), np.array(columns.T, dtype=self._factor.dtype, order="C")
        _call("potrs", solutions, b"L", size, len(solutions), self._factor, size, solutions, size)
        return solutions.T


def top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest eigenvalues, falling, and (size, count) eigenvectors. The matrix is overwritten.

    The tridiagonal form is solved in float64 whatever the matrix's type. In float32, LAPACK takes eigenvalues within
    a millionth of the largest for equal, which mixes the last kept component with the first that is dropped.
    """
    matrix, size = np.ascontiguousarray(matrix), len(matrix)
    diagonal, beside, reflectors = np.zeros((3, size), dtype=matrix.dtype)
    work = np.empty(128 * size + 8192, dtype=matrix.dtype)
    _call("sytrd", matrix, b"L", size, matrix, size, diagonal, beside, reflectors, work, len(work))
    values, short = _top_of_tridiagonal(
        diagonal.astype(np.float64), beside.astype(np.float64), count, float(np.finfo(matrix.dtype).eps)
    )
    top = np.zeros((count, size), dtype=matrix.dtype)  # LAPACK's columns are these rows
    top[:, : (used := short.shape[1])] = short
    if used > 1:  # the later reflectors touch only zeros
        shape, place = (size - 1, count, used - 1), (matrix[:, 1:], size, reflectors, top[:, 1:], size)
        _call("ormqr", matrix, b"L", b"N", *shape, *place, work, len(work))
    return values, top.T


def _top_of_tridiagonal(diagonal: Array, beside: Array, count: int, precision: float) -> tuple[Array, Array]:
    """Eigenvalues, and eigenvectors as rows without their trailing zeros.

    As in Lanczos's method, the top eigenvectors die away along the diagonal, so a leading submatrix usually holds them.
    """

    def leading(size: int) -> tuple[Array, Array]:
        values, vectors = diagonal[:size].copy(), np.empty((size, size))
        work, integers = np.empty(size * size + 4 * size + 1), np.empty(5 * size + 3, dtype=np.int64)
        space = (work, len(work), integers, len(integers))
        _call("stedc", values, b"I", size, values, beside.copy(), vectors, size, *space)
        return values[: -count - 1 : -1], vectors[: -count - 1 : -1]

    size = len(diagonal)
    if size > 2 * count:
        try:
            (least,), vector = eigh_tridiagonal(
                diagonal, beside[:-1], select="i", select_range=(size - count,) * 2
            )
        except LinAlgError:  # its inverse iteration can fail where eigenvalues are equal
            return leading(size)
        needed = max(count, int(np.flatnonzero(np.abs(vector) > precision / 8)[-1])) + 8
        if needed < size:
            values, vectors = leading(needed)
            # They are eigenpairs of the whole if nothing leaks past it, and the top ones if the least agrees.
            leak = np.abs(beside[needed - 1] * vectors[:, -1]).max()
            if max(leak, abs(values[-1] - least)) <= precision * least + 1e-15 * values[0]:
                return values, vectors
    return leading(size)
