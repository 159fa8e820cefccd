"""The ways to split a model and its optimizer over ranks. Engines put them together."""
