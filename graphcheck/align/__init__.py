"""The method: finds the layer at which a candidate stops computing what the reference does.

A plain comparison blames every layer after a fault, since each inherits the error of the one before. So the
reference's tape is replayed beside the candidate's trace. Each result is paired, by its values, with one of
the candidate's tensors, and the replay goes on from that partner. Both sides then start every layer from the
same tensors, and a layer's error is its own. docs/method.md has a worked example, and the terms.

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
