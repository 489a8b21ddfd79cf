"""This differential fuzzer mutates the source of the corpus's loops, and compares each mutant with its rewritten copy.

`bases` picks a block, `sites` finds the places in its source, `mutations` changes them with text from `grammar`, and
`mutants` puts those steps together. `calls` lists the inputs, `observe` records all that a call does, `compare` finds
what differs, and `trial` runs one seed. Run `python -m tests.fuzz --help` for the command.
"""
