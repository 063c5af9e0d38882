# Dense layers, which are nearly all of the work, in int8. All that lies between them in int16.
version: 1
target: integer
rules:
  - match: "*"
    ops: [dense]
    activations:
      format: int8
  - match: "*"
    activations:
      format: int16
