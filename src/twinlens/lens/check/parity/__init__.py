"""Parity: whether everything that ships with the candidate does what the reference's does.

A check scores the candidate on the reference's encoding, one example at a time if need be. That
would hide a wrong tokeniser or a leaking mask, so each such thing is tried here by itself.
"""
