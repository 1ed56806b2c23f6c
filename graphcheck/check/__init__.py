"""Takes the model's calls through a candidate, and gathers the evidence for a verdict.

It knows a candidate only by the protocol in `interface/candidate.py`. Read it in this order:

    driver.py     the one loop: each call is screened, recorded or traced back, and then the probes run
    schedules/    which calls there are: samples from a list or a stream, or steps with a state
    call/         one call: its outputs, its layers, and the cause and severity of what differs
    probes/       further inputs, derived from the first sample
    totals/       all calls together: the logbook, metrics, and the report's summary

The words of this package and its neighbours, beside those that `align` defines:

    Subject, Case       a loaded MODEL with its samples; what the reference did on one sample
    Examination, seen   all that is known of one call on one candidate
    Shadow, Row         one alignment of a tape with a trace; one result in it, with its partner and error
    Finding, Cause      what a report says of a fault; that, with its evidence
    twin                another place where the same fault shows
    lone, busy          a result that has no partner; a step that computes, and does not only move data
    grid                the numbers that an int8 scale and zero point can hold
    drift               how far earlier rounding has moved a tensor from the plain run's
    gate                how far apart two tensors' sampled elements may be, for the pair to be measured
    meant               a deviation that `--accept` names, or one of `align/blame/approximations.py`
    rung                one of the further runs that tell the stages apart
    port                a rewrite of the model by hand; as `Port`, a candidate's declared input

A new probe of an op's special values goes in `probes/aiming/aims.py`, and one that changes whole inputs in
`probes/whole_inputs.py`. A quick probe goes in `probes/varying.py`, or for a size `probes/sizes/nearby.py`.
"""
