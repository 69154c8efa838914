"""Optimising a module, and running it before and after with XLA alone."""

from dataclasses import dataclass

import jax
import numpy as np
from helpers import Found, assert_same

import cliffless
from benchmarks.modules import compiled


@dataclass
class Optimised(Found):
    text: str


def optimised(module, platform="cpu", **options):
    findings = []
    text = cliffless.optimize_stablehlo(module, platform=platform, findings=findings, **options)
    assert "cliffless_kernel" not in text
    return Optimised(findings, text)


def run(module, *args):
    return [np.asarray(result) for result in compiled(module)(*jax.tree.leaves(args))]


def same(module, *args, exact=False, part=..., **options):
    outcome = optimised(module, **options)
    with jax.enable_x64(True):
        assert_same(run(outcome.text, *args), [x[part] for x in run(module, *args)], exact)
    return outcome


def lowered(fn, *args, **options):
    return jax.jit(fn, keep_unused=True, **options).lower(*args).as_text(debug_info=True)


def same_as_jax(fn, *args, **options):
    return same(lowered(fn, *args), *args, **options)


def batched_update(start="%clamped"):
    """A vmapped `dynamic_update_slice` in its older spelling, with an iota for the batch."""
    return f"""
func.func @main(%rows: tensor<100x32xf32>, %blocks: tensor<100x2xf32>, %starts: tensor<100x1xi32>)
    -> tensor<100x32xf32> {{
  %batch = stablehlo.iota dim = 0 : tensor<100x1xi32>
  %at = stablehlo.concatenate %batch, %starts, dim = 1
      : (tensor<100x1xi32>, tensor<100x1xi32>) -> tensor<100x2xi32>
  %zero = stablehlo.constant dense<0> : tensor<100x2xi32>
  %limits = stablehlo.constant dense<[99, 30]> : tensor<2xi32>
  %last = stablehlo.broadcast_in_dim %limits, dims = [1] : (tensor<2xi32>) -> tensor<100x2xi32>
  %clamped = stablehlo.clamp %zero, %at, %last : tensor<100x2xi32>
  %result = "stablehlo.scatter"(%rows, {start}, %blocks) <{{unique_indices = true,
      scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],
        inserted_window_dims = [0], scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 1>
      }}> ({{
  ^bb0(%old: tensor<f32>, %new: tensor<f32>):
    stablehlo.return %new : tensor<f32>
  }}) : (tensor<100x32xf32>, tensor<100x2xi32>, tensor<100x2xf32>) -> tensor<100x32xf32>
  return %result : tensor<100x32xf32>
}}"""
