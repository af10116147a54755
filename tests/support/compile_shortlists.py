"""Compile the search kernels for architectures, such as 90, without a GPU, and check the binaries."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xp_cluster_metrics.backends.kernels.triton import shortlist_kernels as kernels
from xp_cluster_metrics.backends.kernels.triton import shortlists as launchers

MAX_SHARED_MEMORY = 99 * 1024  # bytes per block on sm_86 and sm_89, the lowest limit from sm_80 to sm_90


def compile_kernel(architecture, kernel, types, constants):
    """A type of 1 or None is an argument with that value. Pointers are aligned, as in a launch."""
    options = {name: value for name, value in constants.items() if name.startswith("num_")}
    types = dict(zip(kernel.arg_names, types, strict=False))
    constants = {name: value for name, value in constants.items() if name not in options}
    constants |= {name: value for name, value in types.items() if not isinstance(value, str)}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    attributes = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(signature.values()) if x[0] == "*"}
    binary = triton.compile(
        ASTSource(kernel, signature, constants, attributes),
        target=GPUTarget("cuda", architecture, 32),
        options=options | {"enable_fp_fusion": True},
    )
    assert binary.asm["cubin"] and binary.metadata.shared <= MAX_SHARED_MEMORY
    return binary


def compile_search(architecture, precision, n_features):
    is_half = precision is launchers.HALF_PRECISION
    coordinates, scores = ("*fp16", "*fp32") if is_half else ("*fp64", "*fp64")
    types = [coordinates, coordinates, scores, scores, "i32", "i32", scores, scores]
    constants = launchers.get_search_constants(precision, n_features)
    binary = compile_kernel(architecture, kernels.group_minima_kernel, types, constants)
    assert "mma" in binary.asm["ptx"] or not is_half
    assert ".ftz" not in binary.asm["ptx"]  # the key of a zero score is subnormal
    return binary


def compile_row_kernels(architecture, precision, dtype, distance, n_features):
    coordinates, scores = ("*fp16", "*fp32") if precision is launchers.HALF_PRECISION else ("*fp64", "*fp64")
    matrix, constants = [f"*{dtype}", "i32", 1], launchers.get_row_constants(n_features)
    factors = "*fp64" if distance == "cosine" else None
    compile_kernel(architecture, kernels.row_factors_kernel, [*matrix, "i32", "*fp64"], constants)
    types = [*matrix, factors, *matrix, factors, "*i32", "i32", "i32", "*fp64"]
    compile_kernel(architecture, kernels.measure_kernel, types, constants | {"DISTANCE": distance})
    types = [scores, "*i64", "i32", "i32", "*i32", "i32", "*i32"]
    compile_kernel(architecture, kernels.decode_kernel, types, {"THREADS": 1024})
    query_factors = None if distance == "sqeuclidean" else "*fp64"
    for is_gallery in (False, True):
        types = [*matrix, *([factors, "*i32"] if is_gallery else [query_factors, None]), "i32", "i32"]
        types += ["*fp64", "*fp64", coordinates, scores, None if is_gallery else "*fp64", "*fp64"]
        constants = launchers.get_prepare_constants(precision, n_features, distance, is_gallery)
        compile_kernel(architecture, kernels.prepare_kernel, types, constants)


def compile_all(architecture):
    for precision, dtype, distance, n_features in [
        (launchers.HALF_PRECISION, "fp32", "cosine", 384),
        (launchers.HALF_PRECISION, "bf16", "inner_product", 2),
        (launchers.DOUBLE_PRECISION, "u8", "sqeuclidean", 100),
    ]:
        compile_search(architecture, precision, n_features)
        compile_row_kernels(architecture, precision, dtype, distance, n_features)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_all(int(argument))
