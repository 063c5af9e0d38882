# Training in FP8 with delayed scaling: an activation is scaled by the maxima of earlier steps.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts]
    weights: {format: e4m3, granularity: tensor, power_of_two: true}
    activations: {format: e4m3, history: 256, power_of_two: true}
    gradients: {format: e5m2, granularity: tensor, power_of_two: true}
