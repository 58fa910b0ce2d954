"""For each route: a request model, a result model, and a short function that plans the job between them."""
