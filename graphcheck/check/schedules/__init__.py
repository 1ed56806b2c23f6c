"""Says which calls the driver takes through a candidate.

schedule.py        what the driver asks of a schedule
planning.py        chooses the schedules for a model and a candidate
samples.py         calls that stand alone, from a list or a stream
opening.py         binds the candidate for those; `frozen_inputs.py` judges the inputs that it lacks
outputs_only.py    the same with no layer compared, for packs of operators
steps.py           calls that hand on a state; each is a `step_call.py`, and `drift.py` excuses their sum
rerouting.py       counts the tokens of a run that rounding sent to other experts
generating.py      the steps of a transformers model; `recurrence.py` has those of any other
embedding.py       the vision encoder and the embeddings, before a decoder that takes those
side_inputs.py     what else the model makes of a picture, and such a decoder drops
texts.py           lets each side follow its own tokens, for `text` and `wer`
screen.py          measures a call that has no tape
"""
