"""The chart's PostgreSQL, and how the Ingress finds a database."""

import sqlalchemy as sa

from tests.k8s.chart import container, groups, of_kind, render, variables


def named(documents, kind, name="kimi-store"):
    return [d for d in of_kind(documents, kind) if d["metadata"]["name"] == name]


def source_of(group, name):
    return next(e for e in container(group)["env"] if e["name"] == name)["valueFrom"][
        "secretKeyRef"
    ]


def test_by_default_the_cpu_pods_alone_reach_a_database_on_a_kept_volume():
    documents = render()
    cpu, postgres = groups(documents)["cpu"], named(documents, "StatefulSet")[0]["spec"]
    url = sa.make_url(variables(cpu)["KIMI_STORE_URL"])
    assert url.username == url.database == variables(postgres)["POSTGRES_USER"]
    labels = postgres["template"]["metadata"]["labels"]
    assert named(documents, "Service", url.host)[0]["spec"]["selector"].items() <= labels.items()
    secret = source_of(cpu, "PGPASSWORD")
    assert secret == source_of(postgres, "POSTGRES_PASSWORD")
    assert secret["key"] in named(documents, "Secret", secret["name"])[0]["data"]
    (claim,) = named(documents, "PersistentVolumeClaim")
    assert claim["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    (rule,) = named(documents, "NetworkPolicy")[0]["spec"]["ingress"]
    wanted = rule["from"][0]["podSelector"]["matchLabels"].items()
    pods = {name: g["template"]["metadata"]["labels"] for name, g in groups(documents).items()}
    assert [name for name, own in pods.items() if wanted <= own.items()] == ["cpu"]


def test_with_your_own_database_or_no_store_the_chart_runs_none():
    own, off = (
        render(values={"secrets": {"storeUrl": "db"}}),
        render(values={"args": {"store": False}}),
    )
    assert source_of(groups(own)["cpu"], "KIMI_STORE_URL") == {"name": "db", "key": "url"}
    assert "KIMI_STORE_URL" not in variables(groups(off)["cpu"])
    assert not [d for d in own + off if d["metadata"]["name"] == "kimi-store"]
