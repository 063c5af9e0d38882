# As w4a4, but every training step rounds the weights so that their errors cancel, by statistics
# from qjax.calibrate. The weights use the code -8 too.
version: 1
target: integer
rules:
  - match: "*"
    weights:
      format: int4
      learned: true
      narrow: false
      method: gptq
    activations:
      format: int4
      learned: true
