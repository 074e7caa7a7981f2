"""The Parser deployment."""

from ray.serve.handle import DeploymentHandle

from app.cluster.nodes import node_address
from app.cluster.ray_compat import ServeDeployment
from app.config.settings import Settings
from app.parser.owner_actor import ActorClient
from app.parser.service import ParserService
from app.util import children, process, tracing


class Parser(ParserService):
    async def __init__(self, settings: Settings, engine: DeploymentHandle) -> None:  # type: ignore[misc]
        super().__init__(settings, ServeDeployment(engine), ActorClient(settings, engine))
        await self.listen(node_address())
        children.start_server("ray")  # a child imports this process's main module, which is Ray's
        tracing.start_exporter()
        process.prepare_replica()
        process.collect_garbage_in_short_pauses()
