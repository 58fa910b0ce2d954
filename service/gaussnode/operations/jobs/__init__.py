"""What each route does on the engine: check its inputs block by block, call the formulas, and name the results."""
