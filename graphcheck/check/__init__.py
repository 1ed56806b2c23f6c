"""Takes the model's calls through a candidate, and gathers the evidence for a verdict.

It knows a candidate only by the protocol in `interface/candidate.py`. Read it in this order:

    driver.py     the one loop: each call is screened, recorded or traced back, and then the probes run
    schedules/    which calls there are: samples from a list or a stream, or steps with a state
    call/         one call: its outputs, its layers, and the cause and severity of what differs
    probes/       further inputs, derived from the first sample
    totals/       all calls together: the logbook, metrics, and the report's summary
"""
