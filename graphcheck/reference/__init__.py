"""The side that is right: a torch model or an ONNX file, recorded on a tape that can be run again.

Start with `tape`, the data, and `model`, whose `Reference` makes a `Case` of each sample.

- How is a tape made? By `record`, with `calls`, `memory`, `sites`, `watching` and `bounds`; or `onnx_tape`.
- How is it run again? By `replay`, also in the other arithmetics of `noise`.
- What is known of its steps and values? `kinds`, `channels`, `sampling`, `padding`, `random_sizes` and
  `nan_origin`.
- What else can be run? One `submodule`, other `pieces`, or the steps of a `generation`, which have a `reach`.
"""
