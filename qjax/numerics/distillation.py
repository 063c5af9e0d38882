"""Training a quantized classifier to answer as its float model does."""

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
