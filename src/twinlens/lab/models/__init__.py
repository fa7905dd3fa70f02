"""The lab's networks. `docs/models.md` reads them in order, equation by equation.

Every model is called as `model(tile, tap)` and gives each slot's scores over the tokens.
"""
