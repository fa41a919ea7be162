"""A seeded search for programs that the pass rewrites wrongly. docs/search.md is the manual.

    program     a program as lines of Python
    draft       writing one, an op to a line
    weights     the quantized weights and their dequantizers
    patterns    the code that the pass looks for
    mutations   edits that make near misses of it
    keywords    other spellings of a call
    generate    a seed's program
    oracle      how far from eager mode a result may be
    stand_ins   CPU versions of the sources' GPU-only ops
    check       one program under both tracers
    shrink      a failing program, made small
    campaign    many seeds, and their summary

It uses only fp4pass's public names, so that it also runs against other versions.
"""
