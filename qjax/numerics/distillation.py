"""Training a quantized model to answer as its float model does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.checks import as_real


def distillation_loss(
    logits: ArrayLike, teacher_logits: ArrayLike, temperature: float = 1.0
) -> jax.Array:
    """For each row of logits, its divergence from the teacher's, which gets no gradient.

    Hinton et al., "Distilling the Knowledge in a Neural Network" (2015). Whatever the temperature,
    the gradient is about as large as a cross-entropy's, so the two can be averaged.
    """
    student, teacher = (as_real(x).astype(jnp.float32) for x in (logits, teacher_logits))
    if student.shape != teacher.shape or not student.ndim:
        raise ValueError(
            f"Both logits need one shape, with classes last; got {student.shape}, {teacher.shape}."
        )
    if not temperature > 0:
        raise ValueError(f"temperature must be positive; got {temperature}.")
    wanted, given = (
        jax.nn.log_softmax(x / temperature) for x in (lax.stop_gradient(teacher), student)
    )
    gaps = jnp.where(wanted == -jnp.inf, 0, wanted - given)  # A masked class would give 0 * inf.
    return jnp.sum(jnp.exp(wanted) * gaps, -1) * temperature**2


def feature_loss(features: Any, teacher_features: Any) -> jax.Array:
    """How far hidden activations are from the teacher's, which get no gradient: 0 to 4.

    Both are arrays with channels last, or trees of them. Each channel is scaled to unit length over
    the batch, since fitting rescales channels. The squared distances are averaged over an array's
    channels, and then over the arrays. After Romero et al., "FitNets" (2015).
    """
    students, teachers = (
        [as_real(x).astype(jnp.float32) for x in jax.tree.leaves(tree)]
        for tree in (features, teacher_features)
    )
    shapes = [[x.shape for x in arrays] for arrays in (students, teachers)]
    if shapes[0] != shapes[1] or not students or any(x.ndim < 2 for x in students):
        raise ValueError(
            "Both need the same arrays, at least one, each with a batch axis and channels last; "
            f"got {shapes[0]} and {shapes[1]}."
        )
    return jnp.stack(list(map(_distance, students, lax.stop_gradient(teachers)))).mean()


def _distance(student: jax.Array, teacher: jax.Array) -> jax.Array:
    pairs = (student, student), (teacher, teacher), (student, teacher)
    *squares, product = (jnp.sum(a * b, tuple(range(student.ndim - 1))) for a, b in pairs)
    # A channel of zeros, as behind a ReLU, has no direction and keeps its length of zero.
    lengths = sum(jnp.where(x > 0, 1.0, 0.0) for x in squares)
    first, second = (lax.rsqrt(jnp.where(x > 0, x, jnp.inf)) for x in squares)
    return jnp.mean(lengths - 2 * product * first * second)
