# Training in FP8: E4M3 forward and E5M2 gradients, each tensor scaled by its current maximum.
# Scales that are powers of two add no rounding error of their own.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts]
    weights: {format: e4m3, granularity: tensor, power_of_two: true}
    activations: {format: e4m3, granularity: tensor, power_of_two: true}
    gradients: {format: e5m2, granularity: tensor, power_of_two: true}
