"""Prints CustomResourceDefinitions, turned back from the Python models that were generated from the real ones."""

import json

from cloudcoil.models.prometheus_operator.v1 import PodMonitorSpec, PrometheusRuleSpec
from kubeflow_trainer_api.models.jobset_v1alpha2_job_set_spec import JobsetV1alpha2JobSetSpec
from kubeflow_trainer_api.models.trainer_v1alpha1_train_job_spec import TrainerV1alpha1TrainJobSpec
from kubeflow_trainer_api.models.trainer_v1alpha1_training_runtime_spec import TrainerV1alpha1TrainingRuntimeSpec

KEPT = ("type", "enum", "pattern", "required", "minLength", "minimum", "maximum")


def structural(schema, definitions):
    """Kubernetes takes no references, and no unions but integer-or-string."""
    if "$ref" in schema:
        return structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    choices = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
    if len(choices) == 1:
        return structural(choices[0], definitions)
    if choices or "actual_instance" in schema.get("properties", ()):
        return {"x-kubernetes-int-or-string": True}
    result = {key: schema[key] for key in KEPT if key in schema}
    if "properties" in schema:
        result["properties"] = {name: structural(each, definitions) for name, each in schema["properties"].items()}
    elif isinstance(values := schema.get("additionalProperties"), dict):
        result["additionalProperties"] = structural(values, definitions)
    elif "items" in schema:
        result["items"] = structural(schema["items"], definitions)
    elif schema.get("type", "object") == "object":
        result["x-kubernetes-preserve-unknown-fields"] = True
    return result


def definition(group, version, kind, model, scope="Namespaced"):
    schema, plural = model.model_json_schema(), f"{kind.lower()}s"
    whole = {"type": "object", "properties": {"spec": structural(schema, schema["$defs"])}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": whole}}],
        },
    }


items = [
    definition("monitoring.coreos.com", "v1", "PodMonitor", PodMonitorSpec),
    definition("monitoring.coreos.com", "v1", "PrometheusRule", PrometheusRuleSpec),
    definition("jobset.x-k8s.io", "v1alpha2", "JobSet", JobsetV1alpha2JobSetSpec),
    definition("trainer.kubeflow.org", "v1alpha1", "TrainJob", TrainerV1alpha1TrainJobSpec),
    definition(
        "trainer.kubeflow.org", "v1alpha1", "ClusterTrainingRuntime", TrainerV1alpha1TrainingRuntimeSpec, "Cluster"
    ),
]
print(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
