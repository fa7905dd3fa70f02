"""Attribution: each block's and each weight matrix's share of a check's divergence.

`sample.py` draws the inputs, `shares.py` estimates every share at once, `restoring.py` confirms the
leading ones by experiment on other inputs, and `advice.py` says what to keep precise.
"""
