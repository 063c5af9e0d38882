# Weights in OCP Microscaling FP4: blocks of 32 that share a power of two.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts, tied]
    weights:
      format: mxfp4
