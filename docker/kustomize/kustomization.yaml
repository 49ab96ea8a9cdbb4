# Adds numalaunch to the first container of every Deployment and StatefulSet, except those labelled numalaunch=off.
# A patch cannot see an image's ENTRYPOINT, so the command stays as it is: a hook on PYTHONPATH hands the engine's
# start to the launcher. So it places only Python servers; for any other, use `numalaunch kube-inject`.
# See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: installer.yaml
    target: { group: apps, kind: Deployment|StatefulSet, labelSelector: numalaunch!=off }

# Unlike a patch, a replacement needs no container's name, creates a list that is missing, and can extend a value.
# Before Kustomize 5.8 it takes no pattern for a kind.
replacements:
  - sourceValue: /numalaunch
    targets:
      - select: &deployments { group: apps, kind: Deployment, labelSelector: numalaunch!=off }
        fieldPaths: &mount ["spec.template.spec.containers.0.volumeMounts.[name=numalaunch].mountPath"]
        options: { create: true }
      - select: &statefulsets { group: apps, kind: StatefulSet, labelSelector: numalaunch!=off }
        fieldPaths: *mount
        options: { create: true }
  - sourceValue: /numalaunch/numalaunch.pyz/numalaunch/launch/hook
    targets:
      - select: *deployments
        fieldPaths: &pythonpath ["spec.template.spec.containers.0.env.[name=PYTHONPATH].value"]
        options: &prepend { create: true, delimiter: ":", index: -1 }
      - select: *statefulsets
        fieldPaths: *pythonpath
        options: *prepend

  # Where there was no PYTHONPATH, that leaves a colon at the end, which Python reads as the working folder. So such a
  # value is replaced. A replacement must match something, so a variable is added for it, and removed again below.
  - sourceValue: "/numalaunch/numalaunch.pyz/numalaunch/launch/hook:"
    targets:
      - select: *deployments
        fieldPaths: &scaffold ["spec.template.spec.containers.0.env.[name=_NUMALAUNCH_SCAFFOLD].value"]
        options: { create: true }
      - select: *statefulsets
        fieldPaths: *scaffold
        options: { create: true }
  - sourceValue: /numalaunch/numalaunch.pyz/numalaunch/launch/hook
    targets:
      - select: *deployments
        # A pattern, which is matched against the value as YAML writes it, with its quotes.
        fieldPaths: &with_colon
          - spec.template.spec.containers.0.env.[value=^\W?/numalaunch/numalaunch.pyz/numalaunch/launch/hook:(\x22|\x27)?$].value
      - select: *statefulsets
        fieldPaths: *with_colon

# Unlike `patches`, these run after the replacements.
transformers:
  - |-
    apiVersion: builtin
    kind: PatchTransformer
    metadata: { name: remove-scaffold }
    target: { group: apps, kind: Deployment|StatefulSet, labelSelector: numalaunch!=off }
    patch: '[{ "op": "remove", "path": "/spec/template/spec/containers/0/env/-1" }]'
