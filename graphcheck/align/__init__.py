"""The method: finds the layer at which a candidate stops computing what the reference does.

A plain comparison blames every layer after a fault, since each inherits the error of the one before. So the
reference's tape is replayed beside the candidate's trace. Each result is paired, by its values, with one of
the candidate's tensors, and the replay goes on from that partner. Both sides then start every layer from the
same tensors, and a layer's error is its own. docs/method.md has a worked example.

The terms:

    tape         a recording of one run of the reference: each op, or *step*, with its operands and its line
    replay       to run a piece of the tape again, perhaps from other values
    tap          to make a value inside the candidate readable; as *deployed*, it has no taps and is optimized
    partner      the candidate's tensor that holds a result of the tape, which is then *aligned*
    adopt        to go on from the partner, in place of the reference's own result
    span         the steps from the last adopted tensors to the next aligned result; a report's *layer*
    own error    how far a span's result is from its partner, when both started from the same tensors
    floor        the error that rounding gives a span, worked out from its kinds of op and their sizes
    shake        to change operands at random by a few roundings, to see how much a span magnifies that
    limit        the own error that a span may have: its floor, or more where it magnifies rounding

The four rooms, of which each imports only from those above it:

    match/       pairs the results that agree, measures each pair against its limit, and adopts it
    search/      finds the pairs that disagree, and gets the two sides back in step after each
    blame/       turns such a pair into a finding: which modules, which op and which line
    quantized/   checks what only a low precision can get wrong: scales, grids and overflow

The modules beside them put the rooms together. Start reading at the first.

    alignment    runs the method on one tape and one trace
    causes       makes one cause of each fault
    coverage     counts the results that found a partner
    report_rows  chooses the rows that a report shows, and describes them
"""
