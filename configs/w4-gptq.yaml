# As w4, but qjax.calibrate chooses the codes and ranges that keep the outputs closest to float.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts]
    weights:
      format: int4
      block_size: 128
      symmetric: false
      method: gptq
