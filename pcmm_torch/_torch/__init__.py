"""Surgery on a torch model, after which its linear layers run encrypted."""
