"""The same density as an MLServer runtime."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from scipy.stats import multivariate_normal


class Density(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        x, mean, covariance = map(NumpyCodec.decode_input, payload.inputs)
        logs = multivariate_normal(mean, covariance).logpdf(x).reshape(-1)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("log_density", logs)])
