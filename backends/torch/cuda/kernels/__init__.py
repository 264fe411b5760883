"""Triton kernels. Offsets are int64, since a cache can hold more than 2**31 elements.

Triton compiles again for each new alignment of an argument. Those that vary from step to step are listed in
`do_not_specialize`, so nothing compiles while serving, and the code that was checked at load is the code that runs.
"""
