"""The placement rules. They read no file and no variable."""
