apiVersion: v2
name: kimi-serve
description: Moonshot's Kimi on Ray Serve and vLLM, as a KubeRay RayService
version: 0.2.0
appVersion: 0.2.0
