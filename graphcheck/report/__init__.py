"""Results for people and for CI: terminal, HTML and JUnit.

Start with `terminal`. It shares its `wording` with `html/` and `junit`, which `saving` writes to checked
`destinations`. `console` and `markdown` keep names plain text, and `notebook` shows a report in Jupyter.
`inspection` and `providers` print for the commands `inspect` and `providers`.
"""
