"""`fix`: searches for an ONNX file that passes, and writes it once that is proved.

Start with `run`, which takes one call from the first comparison to the written file.

- `request` refuses a call that cannot succeed, before torch is imported.
- `bugs/` searches for repairs of conversion bugs, and `lowering/` for a better int8 or fp16 file.
- `workshop` holds what both searches share: the first diagnosis, the clock, and the record of attempts.
- `surgery` has the edits of a graph that both are built from.
- `proof` says what a result must pass.
- `destinations` puts the result in its place.

The package is not named `fix`, which would hide the function of that name.

A new move against a bug is a file of `bugs/moves/`, ordered in its `order.py`; an op's definition goes in
`bugs/ways/definitions.py`. A further low precision is a `Lowering`, chosen in `lowering/preparing.py`, and a
further use of a rounded weight is a `WeightUse` in `lowering/in_place/`.
"""
