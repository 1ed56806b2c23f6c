"""Where cases come from. A source of groups has `calls(group, seed)`, which lists their builders."""
