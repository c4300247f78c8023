"""The SGLang plugin. `plugin` is its entry point, and the only module here that imports without SGLang."""
