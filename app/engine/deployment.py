"""The two deployments that run vLLM: the Engine, and the Prefill that it may call."""

from ray import serve
from ray.serve.handle import DeploymentHandle

from app.cluster.nodes import node_address, own_nodes
from app.cluster.ray_compat import ServeDeployment
from app.config.settings import Settings
from app.engine.service import EngineService
from app.engine.split.prefill import PrefillService
from app.engine.split.remote import RemotePrefill
from app.engine.vllm_replica import VllmReplica
from app.protocol.admission import Location


class Engine(VllmReplica, EngineService):
    async def __init__(self, settings: Settings, prefill: DeploymentHandle | None) -> None:  # type: ignore[misc]
        client, remote = await self._load_model(settings), None
        if prefill:
            remote = RemotePrefill(settings, client, ServeDeployment(prefill))
            await remote.listen(node_address())
        name = serve.get_replica_context().replica_id.unique_id
        location = Location(own_nodes(), self._gang.gang_id if self._gang else "")
        super().__init__(settings, client, name, remote, location)
        client.on_step = self.step_done


class Prefill(VllmReplica, PrefillService):
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        super().__init__(settings, await self._load_model(settings))
