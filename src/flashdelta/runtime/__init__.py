"""Takes a public call to a back end: arguments, validation, dispatch, plans and warm-up."""
