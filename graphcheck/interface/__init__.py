"""A candidate as the rest of graphcheck sees it, and how its inputs and outputs meet the model's.

candidate.py      the protocol: `Candidate`, `Runnable` and `Observation`
capabilities.py   what only some candidates can do
ports.py          `Interface`: the inputs, outputs and state that a candidate declares
deployment.py     the candidates that make up one model, such as an encoder and a decoder
binding.py        decides which input goes to which port, among the `assignments`, or by `converting`
feeding.py        applies that decision to each call; `carrying` adds a cache or state
output_forms.py   reads an output that a format keeps with its channels last, or without its axes of size 1
model_ports.py    the names and the steady sizes that the model gives its own inputs and outputs
decoder.py        works out the further inputs that a transformers decoder's file asks for
pairing.py        decides which output is which
names.py          matches two spellings of one input or output
state_links.py    which outputs feed the next call; `crossed_state` finds those that feed the wrong input
hidden_state.py   finds what the model keeps between calls, and a graph cannot
moving_state.py   reads the numbers that its modules hold, for that
"""
