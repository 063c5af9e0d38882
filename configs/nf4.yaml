# Weights in NormalFloat4, in blocks of 64.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts, tied]
    weights:
      format: nf4
      block_size: 64
