"""The usual way to serve a density: FastAPI, Pydantic lists and SciPy, in an `async def` route, its faster form."""

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from scipy.stats import multivariate_normal

app = FastAPI()


class Gaussian(BaseModel):
    mean: list[float]
    covariance: list[list[float]]


class Query(BaseModel):
    x: list[list[float]]
    gaussian: Gaussian


class Answer(BaseModel):
    log_density: list[float]


@app.post("/log-density")
async def log_density(query: Query) -> Answer:
    logs = multivariate_normal(query.gaussian.mean, query.gaussian.covariance).logpdf(query.x)
    return Answer(log_density=logs.reshape(-1).tolist())


@app.post("/empty")
async def empty(request: Request) -> Response:
    """The floor: it takes the body and does nothing."""
    async for _ in request.stream():
        pass
    return Response()
