{{- if .Values.crd.install }}
# Generated from the schema by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: federations.fedkeel.io
spec:
  group: fedkeel.io
  scope: Namespaced
  names:
    kind: Federation
    plural: federations
    singular: federation
    shortNames:
    - fed
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Round
      type: integer
      jsonPath: .status.round
    - name: Rounds
      type: integer
      jsonPath: .spec.rounds
    - name: Metric
      type: string
      jsonPath: .status.best.metric
    - name: Best
      type: number
      jsonPath: .status.best.value
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: One model, trained across sites whose data stays where it is.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            type: object
            properties:
              rounds:
                description: How many rounds to train. Raising it continues a run.
                maximum: 1000000
                minimum: 1
                type: integer
              seed:
                description: Reaches learners as site.seed, and determines every task.seed.
                maximum: 4294967295
                minimum: 0
                type: integer
                default: 0
              learner:
                description: The code that trains at every site.
                type: object
                properties:
                  entrypoint:
                    description: module:callable. It is called with a Site and returns a Learner.
                    maxLength: 256
                    pattern: ^[A-Za-z_][-A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                  image:
                    description: 'The collaborators'' image. Default: the chart''s torch image.'
                    maxLength: 512
                    pattern: ^[^\s]*$
                    type: string
                  code:
                    description: Files to put on the import path. Locally, the manifest's folder is used instead.
                    type: object
                    properties:
                      configMap:
                        description: A ConfigMap in this namespace whose keys are file names.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - configMap
                  config:
                    description: Free-form settings that every site receives as site.config.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  learningRate:
                    minimum: 0
                    type: number
                    description: Reaches the learner as task.learning_rate.
                  maxAttempts:
                    description: How often a site tries a task before it is excused from it.
                    maximum: 100
                    minimum: 1
                    type: integer
                    default: 3
                  stateStorage:
                    description: A claim per site, so that Result.state outlives the site's pod.
                    type: object
                    properties:
                      storageClassName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: 'Default: the cluster''s default class.'
                      size:
                        description: Each claim's size. Allow for three copies of the state.
                        maxLength: 32
                        pattern: ^[1-9][0-9]*(\.[0-9]+)?(Ki|Mi|Gi|Ti|Pi|k|M|G|T|P)$
                        type: string
                        default: 1Gi
                  podTemplate:
                    description: Merged into every collaborator's pod. The container is named collaborator.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                required:
                - entrypoint
                x-kubernetes-validations:
                - rule: has(self.entrypoint) == has(oldSelf.entrypoint) && (!has(self.entrypoint) || self.entrypoint
                    == oldSelf.entrypoint)
                  fieldPath: .entrypoint
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                - rule: has(self.code) == has(oldSelf.code) && (!has(self.code) || self.code == oldSelf.code)
                  fieldPath: .code
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                - rule: has(self.config) == has(oldSelf.config) && (!has(self.config) || self.config == oldSelf.config)
                  fieldPath: .config
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                - rule: has(self.learningRate) == has(oldSelf.learningRate) && (!has(self.learningRate) || self.learningRate
                    == oldSelf.learningRate)
                  fieldPath: .learningRate
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                - rule: has(self.maxAttempts) == has(oldSelf.maxAttempts) && (!has(self.maxAttempts) || self.maxAttempts
                    == oldSelf.maxAttempts)
                  fieldPath: .maxAttempts
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                - rule: has(self.stateStorage) == has(oldSelf.stateStorage) && (!has(self.stateStorage) || self.stateStorage
                    == oldSelf.stateStorage)
                  fieldPath: .stateStorage
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
              collaborators:
                description: The sites. Nobody else can take part.
                items:
                  type: object
                  properties:
                    name:
                      description: The site's name, and its certificate's.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    replicas:
                      maximum: 10000
                      minimum: 1
                      type: integer
                      description: Makes this many sites, named NAME-0, NAME-1, ...
                    config:
                      description: Overlaid, key by key, on learner.config.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      default: {}
                    podTemplate:
                      description: Merged into this site's pod, after learner.podTemplate.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      default: {}
                  required:
                  - name
                  x-kubernetes-validations:
                  - message: a name with replicas has at most 58 characters
                    rule: '!has(self.replicas) || size(self.name) <= 58'
                  - rule: has(self.config) == has(oldSelf.config) && (!has(self.config) || self.config == oldSelf.config)
                    fieldPath: .config
                    reason: FieldValueForbidden
                    message: cannot change during a run; undo the edit, or create another Federation
                maxItems: 256
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: a federation has at most 10000 sites
                  rule: 'self.map(c, has(c.replicas) ? c.replicas : 1).sum() <= 10000'
                - message: 'two sites have the same name (replicas are named NAME-0, NAME-1, ...): rename one'
                  rule: self.all(b, has(b.replicas) || !b.name.matches('-(0|[1-9][0-9]{0,4})$') || [b.name.substring(0,
                    b.name.lastIndexOf('-'))].all(stem, self.all(a, a.name != stem || !has(a.replicas) || int(b.name.substring(size(stem)
                    + 1)) >= a.replicas)))
              evaluation:
                description: How models are scored.
                type: object
                properties:
                  best:
                    description: 'How the best model is chosen. Default: by accuracy if reported, else by loss.'
                    type: object
                    properties:
                      metric:
                        description: A metric that evaluate returns.
                        maxLength: 128
                        minLength: 1
                        type: string
                      goal:
                        enum:
                        - Maximize
                        - Minimize
                        type: string
                        description: 'Default: Minimize for a name such as loss, error, cross_entropy or rmse, else
                          Maximize.'
                    required:
                    - metric
                x-kubernetes-validations:
                - rule: has(self.best) == has(oldSelf.best) && (!has(self.best) || self.best == oldSelf.best)
                  fieldPath: .best
                  reason: FieldValueForbidden
                  message: cannot change during a run; undo the edit, or create another Federation
                default: {}
              storage:
                description: The claim that holds the results. It outlives the Federation.
                type: object
                properties:
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: 'Default: the cluster''s default class.'
                  size:
                    maxLength: 32
                    pattern: ^[1-9][0-9]*(\.[0-9]+)?(Ki|Mi|Gi|Ti|Pi|k|M|G|T|P)$
                    type: string
                    description: 'Allow for five copies of the model. Default: 10Gi.'
                default: {}
              aggregator:
                description: The aggregator's pod.
                type: object
                properties:
                  image:
                    description: 'The aggregator''s image. Default: the operator''s own.'
                    maxLength: 512
                    pattern: ^[^\s]*$
                    type: string
                  podTemplate:
                    description: Merged into the aggregator's pod. The container is named aggregator.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                default: {}
            required:
            - rounds
            - learner
            - collaborators
            x-kubernetes-validations:
            - rule: has(self.seed) == has(oldSelf.seed) && (!has(self.seed) || self.seed == oldSelf.seed)
              fieldPath: .seed
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or create another Federation
            - rule: has(self.storage) == has(oldSelf.storage) && (!has(self.storage) || self.storage == oldSelf.storage)
              fieldPath: .storage
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or create another Federation
            description: What to train, and where.
          status:
            type: object
            properties:
              phase:
                description: Pending until the initial model is committed.
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                type: string
              message:
                description: What the run is waiting for, or how it ended.
                type: string
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              conditions:
                description: Ready, Complete and Failed.
                items:
                  type: object
                  properties:
                    type:
                      description: Ready (training can go on), Complete or Failed.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one CamelCase word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    observedGeneration:
                      description: The generation that this was found for.
                      type: integer
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              round:
                description: How many rounds are committed.
                type: integer
              metrics:
                description: The latest metrics, by task.
                type: object
                properties:
                  train:
                    additionalProperties:
                      type: number
                    description: Weighted means from the last completed round.
                    type: object
                  evaluate:
                    additionalProperties:
                      type: number
                    description: Weighted means for the last model that was scored.
                    type: object
              best:
                description: The best model so far.
                type: object
                properties:
                  round:
                    description: The round that made the best model.
                    type: integer
                  metric:
                    description: The metric by which models are compared.
                    type: string
                  goal:
                    description: Whether higher or lower is better.
                    enum:
                    - Maximize
                    - Minimize
                    type: string
                  value:
                    description: The best model's score.
                    type: number
                required:
                - round
                - metric
                - goal
                - value
              collaborators:
                description: The sites, as the aggregator last saw them.
                type: object
                properties:
                  total:
                    description: How many sites the spec names.
                    type: integer
                  connected:
                    description: How many of them are connected.
                    type: integer
                  sites:
                    description: At most 20 sites, with preference for the failing, absent and busy.
                    items:
                      type: object
                      properties:
                        name:
                          description: The site's name.
                          type: string
                        connected:
                          description: Whether the site has a connection to the aggregator.
                          type: boolean
                        task:
                          type: string
                          description: The task that the round still needs from this site.
                        problem:
                          type: string
                          description: Why its last task failed.
                      required:
                      - name
                      - connected
                    type: array
                required:
                - total
                - connected
                - sites
              storage:
                description: Where the results are.
                type: object
                properties:
                  claimName:
                    description: The PersistentVolumeClaim that holds the results.
                    type: string
                required:
                - claimName
              images:
                description: The default images, pinned when the run began.
                type: object
                properties:
                  aggregator:
                    description: Used unless spec.aggregator.image is set.
                    type: string
                  collaborator:
                    description: Used unless spec.learner.image is set.
                    type: string
                required:
                - aggregator
                - collaborator
              warnings:
                description: What the aggregator found amiss and worked around.
                items:
                  type: string
                type: array
            description: How the run stands.
{{- end }}
