"""Makes a failing case smaller, whether that is a Program or the user's source.

A `Problem` holds the smallest failing case so far. A pass is a plain function that proposes candidates to it, and
`Problem.reduce` runs the passes until none of them finds anything. A `Subject` says what the cases are.
"""
