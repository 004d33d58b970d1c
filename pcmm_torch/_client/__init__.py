"""The key holder's side of a layer: round, batch, ask, check and rescale."""
