# Generated from the schema by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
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
      type: string
      jsonPath: .status.bestRounded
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
                maximum: 1000000
                minimum: 1
                type: integer
                description: How many rounds to train, or trees to grow. Raising it continues a run. Required for
                  Train and BoostedTrees. For Custom, it is an optional limit on the questions.
              workflow:
                description: 'What the run does. Default: it trains.'
                type: object
                properties:
                  type:
                    description: Train a model, only score one, describe the sites' tables, grow trees from them,
                      or run a workflow of your own.
                    enum:
                    - Train
                    - Evaluate
                    - Statistics
                    - BoostedTrees
                    - Custom
                    type: string
                    default: Train
                  trees:
                    description: 'For BoostedTrees: the trees'' settings.'
                    type: object
                    properties:
                      target:
                        description: The column to predict.
                        maxLength: 256
                        minLength: 1
                        type: string
                      objective:
                        description: Logistic is for two classes, and SquaredError for a quantity.
                        enum:
                        - Logistic
                        - SquaredError
                        type: string
                        default: Logistic
                      positive:
                        items:
                          maxLength: 256
                          x-kubernetes-int-or-string: true
                        maxItems: 1000
                        minItems: 1
                        type: array
                        description: 'The target''s values that count as class 1. Default: the target holds only
                          0 and 1.'
                      maxDepth:
                        description: The most splits above a leaf.
                        maximum: 12
                        minimum: 1
                        type: integer
                        default: 6
                      learningRate:
                        description: Each tree's values are multiplied by this.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                        default: 0.3
                      bins:
                        description: A column of numbers is cut into at most this many.
                        maximum: 1024
                        minimum: 2
                        type: integer
                        default: 64
                      l2Penalty:
                        description: It shrinks the leaves' values. XGBoost calls it lambda.
                        maximum: 1.0e+18
                        minimum: 0
                        type: number
                        default: 1
                      minChildWeight:
                        description: The least sum of second derivatives in a leaf.
                        maximum: 1.0e+18
                        minimum: 0
                        type: number
                        default: 1
                    required:
                    - target
                    x-kubernetes-validations:
                    - message: positive is only for objective Logistic; remove it
                      rule: '!has(self.positive) || self.objective in [''Logistic'']'
                  entrypoint:
                    maxLength: 256
                    pattern: ^[A-Za-z_][-A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                    description: 'For Custom: module:callable. It runs in the aggregator, and is called with a Round.'
                x-kubernetes-validations:
                - message: entrypoint is only for type Custom; remove it
                  rule: '!has(self.entrypoint) || self.type in [''Custom'']'
                - message: entrypoint is required with type Custom
                  rule: has(self.entrypoint) || !(self.type in ['Custom'])
                - message: trees is only for type BoostedTrees; remove it
                  rule: '!has(self.trees) || self.type in [''BoostedTrees'']'
                - message: trees is required with type BoostedTrees
                  rule: has(self.trees) || !(self.type in ['BoostedTrees'])
              statistics:
                description: How the sites' tables are described. With Train or Evaluate, that is done first, and
                  every task gets the figures.
                type: object
                properties:
                  columns:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 2000
                    minItems: 1
                    type: array
                    description: 'The columns to describe, or to grow trees from. Default: all.'
                  bins:
                    description: How many bins a histogram has.
                    maximum: 256
                    minimum: 2
                    type: integer
                    default: 20
                  minCount:
                    description: A site withholds smaller counts, and figures of fewer rows. No leaf of a tree has
                      fewer rows.
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    default: 5
                  maxCategories:
                    description: Text with more different values at a site counts as identifiers, which are not
                      named.
                    maximum: 1000
                    minimum: 2
                    type: integer
                    default: 20
              runId:
                maxLength: 63
                pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                type: string
                description: On a cluster, changing it starts a new run, and frozen fields may change in the same
                  edit. The earlier run's results stay.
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
                  name:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: Which of the learners in their site.yaml the members run. Required with consortium,
                      and only for that.
                  entrypoint:
                    maxLength: 256
                    pattern: ^[A-Za-z_][-A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                    description: module:callable. It is called with a Site and returns a Learner.
                  command:
                    items:
                      maxLength: 4096
                      pattern: ^[^\x00]*$
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: 'Instead of entrypoint: a program and its arguments, such as [python, train.py].
                      Each site starts it, and it calls fedkeel.connect.'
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
                  schedule:
                    description: How learningRate changes from round to round.
                    type: object
                    properties:
                      decay:
                        description: 'With u = rounds since warm-up / decayRounds: 1, rate^u, 1/(1+rate*u), or its
                          root.'
                        enum:
                        - Constant
                        - Exponential
                        - InverseLinear
                        - InverseSqrt
                        type: string
                        default: Constant
                      rate:
                        minimum: 0
                        type: number
                        description: Required, unless decay is Constant.
                      decayRounds:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: 'The unit of u. Default: 1.'
                      staircase:
                        type: boolean
                        description: 'Whether u is rounded down. Default: false.'
                      warmupRounds:
                        description: Rounds over which the rate first rises evenly.
                        maximum: 1000000
                        minimum: 0
                        type: integer
                        default: 0
                    x-kubernetes-validations:
                    - message: rate is only for decay Exponential or InverseLinear or InverseSqrt; remove it
                      rule: '!has(self.rate) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                    - message: rate is required with decay Exponential or InverseLinear or InverseSqrt
                      rule: has(self.rate) || !(self.decay in ['Exponential', 'InverseLinear', 'InverseSqrt'])
                    - message: decayRounds is only for decay Exponential or InverseLinear or InverseSqrt; remove
                        it
                      rule: '!has(self.decayRounds) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                    - message: staircase is only for decay Exponential or InverseLinear or InverseSqrt; remove it
                      rule: '!has(self.staircase) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                    - message: an Exponential rate above 1 would grow without bound; use 1 or less
                      rule: self.decay != 'Exponential' || !has(self.rate) || self.rate <= 1.0
                  optimizerState:
                    description: Whether a site's optimizer starts afresh, from its own state, or from all sites'.
                    enum:
                    - Reset
                    - ContinueLocal
                    - ContinueGlobal
                    type: string
                    default: Reset
                  localTensors:
                    description: Patterns, such as *.norm.*, for the names of tensors that never leave their site.
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                    default: []
                  maxAttempts:
                    description: How often a site tries a task before it is excused from it.
                    maximum: 100
                    minimum: 1
                    type: integer
                    default: 3
                  stateStorage:
                    description: A claim per site, so that its state outlives its pod. Automatic if the spec needs
                      it. It may be added during a run, and is frozen from then on.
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
                  jobLabels:
                    additionalProperties:
                      type: string
                    type: object
                    description: For every collaborator's Job, such as the name of a Kueue queue.
                x-kubernetes-validations:
                - message: give either entrypoint, such as learner:build, or command, such as [python, train.py]
                  rule: 'has(self.entrypoint) ? !has(self.command) : has(self.command) || has(self.name)'
                - message: a schedule needs a learningRate to start from
                  rule: '!has(self.schedule) || has(self.learningRate)'
              consortium:
                maxLength: 40
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                type: string
                description: A Consortium in this namespace. Its members are the external sites, with no invites.
              collaborators:
                description: The sites. Nobody else can take part. Required without consortium. With consortium
                  and no external entry, all its members take part too.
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
                    pods:
                      maximum: 256
                      minimum: 1
                      type: integer
                      description: 'The site runs learner.command on this many pods, as one torch.distributed group.
                        Default: 1.'
                    tasks:
                      description: What the site may be asked to do.
                      items:
                        enum:
                        - Train
                        - Evaluate
                        type: string
                      maxItems: 2
                      minItems: 1
                      type: array
                      x-kubernetes-list-type: set
                      default:
                      - Train
                      - Evaluate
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
                    jobLabels:
                      additionalProperties:
                        type: string
                      type: object
                      description: For this site's Job, after learner.jobLabels.
                    external:
                      type: boolean
                      description: 'Whether the site runs elsewhere, and joins with an invite. Default: false.'
                    credentialGeneration:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: 'Raising it revokes the site''s invite and keys. Default: 1.'
                    stateGeneration:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: 'Raising it resets the site''s state, as after a loss. Default: 1.'
                  required:
                  - name
                  x-kubernetes-validations:
                  - message: a name with replicas has at most 58 characters
                    rule: '!has(self.replicas) || size(self.name) <= 58'
                  - message: 'credentialGeneration is only for a site with external: true; remove it'
                    rule: '!has(self.credentialGeneration) || (has(self.external) && self.external)'
                  - message: pods is only for a site in the cluster; remove it, and give an external site's command
                      in its site.yaml
                    rule: '!has(self.pods) || !has(self.external) || !self.external'
                  - message: credentialGeneration cannot go down, which would undo a revocation; keep it
                    rule: '!has(oldSelf.credentialGeneration) || !has(self.external) || !self.external || (has(self.credentialGeneration)
                      ? self.credentialGeneration : 1) >= oldSelf.credentialGeneration'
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
              initialModel:
                description: 'Where model 0''s values come from. Default: the first site''s initial_model().'
                type: object
                properties:
                  url:
                    description: 'A safetensors file: an http(s), s3, gs, az or file URL, or a path from the code.'
                    maxLength: 8192
                    minLength: 1
                    type: string
                required:
                - url
                x-kubernetes-validations:
                - message: use a path, or a URL that starts with one of file://, http://, https://, s3://, gs://,
                    az://
                  rule: '!self.url.contains(''://'') || [''file://'', ''http://'', ''https://'', ''s3://'', ''gs://'',
                    ''az://''].exists(s, self.url.startsWith(s))'
              aggregation:
                description: How updates become the next model.
                type: object
                properties:
                  method:
                    description: How the sites' models are combined.
                    enum:
                    - WeightedMean
                    - Median
                    - TrimmedMean
                    - Krum
                    - GeometricMedian
                    - Custom
                    type: string
                    default: WeightedMean
                  trimFraction:
                    minimum: 0
                    type: number
                    description: 'For TrimmedMean: the share dropped at each end.'
                  byzantine:
                    maximum: 10000
                    minimum: 0
                    type: integer
                    description: 'For Krum: how many sites may be hostile.'
                  selected:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: 'For Krum: how many updates are averaged. Default: 1.'
                  entrypoint:
                    maxLength: 256
                    pattern: ^[A-Za-z_][-A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                    description: 'For Custom: module:callable. It runs in the aggregator.'
                  buffers:
                    description: 'Whether buffers, such as BatchNorm''s statistics, are combined or stay as in model
                      0. Default: Combine, and under privacy Frozen.'
                    enum:
                    - Combine
                    - Frozen
                    type: string
                  optimizer:
                    description: How the model moves towards the combination.
                    type: object
                    properties:
                      name:
                        description: SGD at a rate of 1 is FedAvg.
                        enum:
                        - SGD
                        - Adagrad
                        - Adam
                        - Yogi
                        type: string
                        default: SGD
                      learningRate:
                        minimum: 0
                        type: number
                        description: 'Default: 1 for SGD, else 0.01.'
                      schedule:
                        description: How learningRate changes from round to round.
                        type: object
                        properties:
                          decay:
                            description: 'With u = rounds since warm-up / decayRounds: 1, rate^u, 1/(1+rate*u),
                              or its root.'
                            enum:
                            - Constant
                            - Exponential
                            - InverseLinear
                            - InverseSqrt
                            type: string
                            default: Constant
                          rate:
                            minimum: 0
                            type: number
                            description: Required, unless decay is Constant.
                          decayRounds:
                            maximum: 1000000
                            minimum: 1
                            type: integer
                            description: 'The unit of u. Default: 1.'
                          staircase:
                            type: boolean
                            description: 'Whether u is rounded down. Default: false.'
                          warmupRounds:
                            description: Rounds over which the rate first rises evenly.
                            maximum: 1000000
                            minimum: 0
                            type: integer
                            default: 0
                        x-kubernetes-validations:
                        - message: rate is only for decay Exponential or InverseLinear or InverseSqrt; remove it
                          rule: '!has(self.rate) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                        - message: rate is required with decay Exponential or InverseLinear or InverseSqrt
                          rule: has(self.rate) || !(self.decay in ['Exponential', 'InverseLinear', 'InverseSqrt'])
                        - message: decayRounds is only for decay Exponential or InverseLinear or InverseSqrt; remove
                            it
                          rule: '!has(self.decayRounds) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                        - message: staircase is only for decay Exponential or InverseLinear or InverseSqrt; remove
                            it
                          rule: '!has(self.staircase) || self.decay in [''Exponential'', ''InverseLinear'', ''InverseSqrt'']'
                        - message: an Exponential rate above 1 would grow without bound; use 1 or less
                          rule: self.decay != 'Exponential' || !has(self.rate) || self.rate <= 1.0
                      momentum:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: 'For SGD. Default: 0.'
                        maximum: 1
                      beta1:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: 'Default: 0 for Adagrad, 0.9 for Adam and Yogi.'
                        maximum: 1
                      beta2:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: 'For Adam and Yogi. Default: 0.99.'
                        maximum: 1
                      tau:
                        exclusiveMinimum: true
                        type: number
                        description: 'Added to the root of v. Default: 0.001.'
                        minimum: 0
                      initialAccumulator:
                        minimum: 0
                        type: number
                        description: 'Where v starts. Default: 0.'
                      biasCorrection:
                        type: boolean
                        description: 'For Adam and Yogi. Default: false.'
                    x-kubernetes-validations:
                    - message: momentum is only for name SGD; remove it
                      rule: '!has(self.momentum) || self.name in [''SGD'']'
                    - message: beta1 is only for name Adagrad or Adam or Yogi; remove it
                      rule: '!has(self.beta1) || self.name in [''Adagrad'', ''Adam'', ''Yogi'']'
                    - message: tau is only for name Adagrad or Adam or Yogi; remove it
                      rule: '!has(self.tau) || self.name in [''Adagrad'', ''Adam'', ''Yogi'']'
                    - message: initialAccumulator is only for name Adagrad or Adam or Yogi; remove it
                      rule: '!has(self.initialAccumulator) || self.name in [''Adagrad'', ''Adam'', ''Yogi'']'
                    - message: beta2 is only for name Adam or Yogi; remove it
                      rule: '!has(self.beta2) || self.name in [''Adam'', ''Yogi'']'
                    - message: biasCorrection is only for name Adam or Yogi; remove it
                      rule: '!has(self.biasCorrection) || self.name in [''Adam'', ''Yogi'']'
                    default:
                      name: SGD
                x-kubernetes-validations:
                - message: trimFraction is only for method TrimmedMean; remove it
                  rule: '!has(self.trimFraction) || self.method in [''TrimmedMean'']'
                - message: trimFraction is required with method TrimmedMean
                  rule: has(self.trimFraction) || !(self.method in ['TrimmedMean'])
                - message: byzantine is only for method Krum; remove it
                  rule: '!has(self.byzantine) || self.method in [''Krum'']'
                - message: byzantine is required with method Krum
                  rule: has(self.byzantine) || !(self.method in ['Krum'])
                - message: selected is only for method Krum; remove it
                  rule: '!has(self.selected) || self.method in [''Krum'']'
                - message: entrypoint is only for method Custom; remove it
                  rule: '!has(self.entrypoint) || self.method in [''Custom'']'
                - message: entrypoint is required with method Custom
                  rule: has(self.entrypoint) || !(self.method in ['Custom'])
                - message: a trimFraction of half or more would leave nothing; use less than 0.5
                  rule: '!has(self.trimFraction) || self.trimFraction < 0.5'
                default:
                  method: WeightedMean
                  optimizer:
                    name: SGD
              compression:
                description: How tensors travel.
                type: object
                properties:
                  upload:
                    description: From the sites to the aggregator.
                    type: object
                    properties:
                      codec:
                        description: All but Lossless carry the change since the model before.
                        enum:
                        - Lossless
                        - Float16
                        - KC
                        - STC
                        - SKC
                        - SCR
                        - EDEN
                        type: string
                        default: Lossless
                      clusters:
                        maximum: 256
                        minimum: 2
                        type: integer
                        description: 'For KC and SKC: how many values a tensor may take. Default: 6.'
                      keep:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: 'For STC and SKC: the share of values that is sent. Default: 0.1.'
                        minimum: 0
                      threshold:
                        minimum: 0
                        type: number
                        description: 'For SCR: drop slices at most this strong, relative to the strongest. Default:
                          0.'
                      bits:
                        maximum: 8
                        minimum: 1
                        type: integer
                        description: 'For EDEN: bits per value. Default: 8.'
                    x-kubernetes-validations:
                    - message: clusters is only for codec KC or SKC; remove it
                      rule: '!has(self.clusters) || self.codec in [''KC'', ''SKC'']'
                    - message: keep is only for codec STC or SKC; remove it
                      rule: '!has(self.keep) || self.codec in [''STC'', ''SKC'']'
                    - message: threshold is only for codec SCR; remove it
                      rule: '!has(self.threshold) || self.codec in [''SCR'']'
                    - message: bits is only for codec EDEN; remove it
                      rule: '!has(self.bits) || self.codec in [''EDEN'']'
                    default:
                      codec: Lossless
                  download:
                    description: From the aggregator to the sites.
                    type: object
                    properties:
                      codec:
                        description: All but Lossless carry the change since the model before.
                        enum:
                        - Lossless
                        - Float16
                        - KC
                        - STC
                        - SKC
                        - SCR
                        - EDEN
                        type: string
                        default: Lossless
                      clusters:
                        maximum: 256
                        minimum: 2
                        type: integer
                        description: 'For KC and SKC: how many values a tensor may take. Default: 6.'
                      keep:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: 'For STC and SKC: the share of values that is sent. Default: 0.1.'
                        minimum: 0
                      threshold:
                        minimum: 0
                        type: number
                        description: 'For SCR: drop slices at most this strong, relative to the strongest. Default:
                          0.'
                      bits:
                        maximum: 8
                        minimum: 1
                        type: integer
                        description: 'For EDEN: bits per value. Default: 8.'
                    x-kubernetes-validations:
                    - message: clusters is only for codec KC or SKC; remove it
                      rule: '!has(self.clusters) || self.codec in [''KC'', ''SKC'']'
                    - message: keep is only for codec STC or SKC; remove it
                      rule: '!has(self.keep) || self.codec in [''STC'', ''SKC'']'
                    - message: threshold is only for codec SCR; remove it
                      rule: '!has(self.threshold) || self.codec in [''SCR'']'
                    - message: bits is only for codec EDEN; remove it
                      rule: '!has(self.bits) || self.codec in [''EDEN'']'
                    default:
                      codec: Lossless
                  errorFeedback:
                    type: boolean
                    description: 'Whether what a codec leaves out is added to the next change. Default: for all
                      but EDEN.'
                default:
                  upload:
                    codec: Lossless
                  download:
                    codec: Lossless
              participation:
                description: Who works in a round, and when it closes.
                type: object
                properties:
                  sampleFraction:
                    description: The share of the sites that may train which is sampled for each round.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                    default: 1.0
                  minResults:
                    description: No round closes with fewer updates.
                    maximum: 10000
                    minimum: 1
                    type: integer
                    default: 1
                  closeAtFraction:
                    description: A round closes once this share of its results is in.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                    default: 1.0
                  deadlineSeconds:
                    exclusiveMinimum: true
                    maximum: 31536000
                    type: number
                    description: 'A round closes this long after its first task went out. Default: it waits.'
                    minimum: 0
                  groups:
                    description: Dealt anew each round from the sites that have both tasks. The rest keep both.
                    items:
                      type: object
                      properties:
                        name:
                          description: Tells the groups apart.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        fraction:
                          description: 'Its share of the sites: rounded down, but at least one.'
                          exclusiveMinimum: true
                          maximum: 1
                          type: number
                          minimum: 0
                        tasks:
                          description: What its sites do in that round.
                          items:
                            enum:
                            - Train
                            - Evaluate
                            type: string
                          maxItems: 2
                          minItems: 1
                          type: array
                          x-kubernetes-list-type: set
                      required:
                      - name
                      - fraction
                      - tasks
                    maxItems: 16
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                    default: []
                x-kubernetes-validations:
                - message: the groups' fractions add up to more than 1; lower them
                  rule: size(self.groups) == 0 || self.groups.map(g, g.fraction).sum() <= 1.01
                default:
                  sampleFraction: 1.0
                  minResults: 1
                  closeAtFraction: 1.0
                  groups: []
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
                        description: 'Default: by the metric''s name. For one that is not known, the run says what
                          it assumed.'
                    required:
                    - metric
                  everyRounds:
                    description: Models 0, N, 2N, ... and the last one are scored.
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    default: 1
                  patience:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: Stop when this many scores in a row are not the best.
                  locallyTuned:
                    description: Whether a site also scores the model that it has just trained.
                    type: boolean
                    default: false
                  crossSite:
                    description: Whether at the end each site scores every site's best model, and the global ones.
                    type: boolean
                    default: false
                default:
                  everyRounds: 1
                  locallyTuned: false
                  crossSite: false
              privacy:
                description: Differential privacy for whole sites, or for each record.
                type: object
                properties:
                  mode:
                    description: Central and Local protect a whole site, with noise on the sum or on each update.
                      Record protects each record, by DP-SGD at the sites.
                    enum:
                    - Central
                    - Local
                    - Record
                    type: string
                  clipNorm:
                    description: An update, or under Record one record's gradient, is scaled down to this L2 norm.
                    maximum: 1000000000000.0
                    minimum: 1.0e-12
                    type: number
                  noiseMultiplier:
                    description: The noise's standard deviation, as a multiple of clipNorm.
                    maximum: 1000000.0
                    minimum: 0.001
                    type: number
                  delta:
                    description: The delta for which epsilon is given.
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                    maximum: 1
                    default: 1.0e-05
                  maxEpsilon:
                    exclusiveMinimum: true
                    type: number
                    description: The run, or under Record each site, stops before a round that would exceed this.
                    minimum: 0
                  sampleRate:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: 'For Record: the chance that a record is in a batch. Default: 1 over the number
                      of batches at each site, which its epsilon then reveals.'
                    minimum: 0
                  disclose:
                    items:
                      enum:
                      - TrainingMetrics
                      - ExampleCount
                      type: string
                    maxItems: 2
                    type: array
                    description: 'For Record: which of TrainingMetrics and ExampleCount leave the sites, with no
                      noise. An external site has to allow them too. Default: neither.'
                required:
                - mode
                - clipNorm
                - noiseMultiplier
                x-kubernetes-validations:
                - message: clipNorm and noiseMultiplier have to be above 0
                  rule: self.clipNorm > 0.0 && self.noiseMultiplier > 0.0
                - message: sampleRate and disclose are for mode Record; remove them
                  rule: self.mode == 'Record' || (!has(self.sampleRate) && !has(self.disclose))
              secureAggregation:
                description: Masks each site's update and sums, so that the aggregator can read only their total.
                type: object
                properties:
                  minSites:
                    maximum: 1000
                    minimum: 3
                    type: integer
                    description: 'No sum has fewer sites. Default: all that have the task Train.'
                  maxChange:
                    description: The most by which a site may change one value of the model in a round. It is a
                      power of two.
                    maximum: 4503599627370496
                    minimum: 1
                    type: integer
                    default: 1048576
                  abandonRound:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: A round to give up, because a site of its sealed cohort is gone for good. That
                      exposes the site's update if its upload had already left.
                x-kubernetes-validations:
                - message: maxChange has to be a power of two, such as 1048576
                  rule: self.maxChange in [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384,
                    32768, 65536, 131072, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432,
                    67108864, 134217728, 268435456, 536870912, 1073741824, 2147483648, 4294967296, 8589934592, 17179869184,
                    34359738368, 68719476736, 137438953472, 274877906944, 549755813888, 1099511627776, 2199023255552,
                    4398046511104, 8796093022208, 17592186044416, 35184372088832, 70368744177664, 140737488355328,
                    281474976710656, 562949953421312, 1125899906842624, 2251799813685248, 4503599627370496]
                nullable: true
              tracking:
                description: Sends each round's metrics, the settings and the result files to MLflow.
                type: object
                properties:
                  mlflow:
                    description: An MLflow server. Its credentials are never in the manifest.
                    type: object
                    properties:
                      uri:
                        description: The server's address, such as http://mlflow:5000.
                        maxLength: 2048
                        type: string
                      experiment:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: 'The experiment, which is created if it is missing. Default: the Federation''s
                          name.'
                    required:
                    - uri
                    x-kubernetes-validations:
                    - message: uri has to be an http:// or https:// address with no user, password or query, such
                        as http://mlflow:5000; put credentials in MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME
                        and MLFLOW_TRACKING_PASSWORD
                      rule: self.uri.matches(r'^https?://([-A-Za-z0-9_.]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~%/]*)?$')
                required:
                - mlflow
              storage:
                description: Where the results are. They outlive the Federation.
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
                    description: 'Allow for five copies of the model, and three of the server optimizer''s state.
                      It can grow, if the class allows that. Default: 10Gi.'
                  scratchSize:
                    maxLength: 32
                    pattern: ^[1-9][0-9]*(\.[0-9]+)?(Ki|Mi|Gi|Ti|Pi|k|M|G|T|P)$
                    type: string
                    description: 'The size of a claim for the aggregator''s scratch files, which lasts as long as
                      its pod. Default: they lie on the node''s disk.'
                  reclaimPolicy:
                    description: Whether the results claim and the sites' claims go with the Federation.
                    enum:
                    - Retain
                    - Delete
                    type: string
                    default: Retain
                  existingClaim:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A claim to use instead of a new one. If it holds an earlier run, that run goes
                      on.
                  url:
                    maxLength: 512
                    pattern: ^(s3|gs|az)://[a-z0-9][-a-z0-9._]*(/[A-Za-z0-9_=][-A-Za-z0-9_.=]*)*/?$
                    type: string
                    description: An s3://, gs:// or az:// prefix, instead of a claim. A folder for the run is added.
                  secretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: 'A Secret whose keys, such as AWS_ACCESS_KEY_ID, become the aggregator''s environment,
                      for url and initialModel.url. Default: the pod''s own identity.'
                x-kubernetes-validations:
                - message: 'give only one of: size and storageClassName, existingClaim, or url'
                  rule: '[has(self.size) || has(self.storageClassName), has(self.existingClaim), has(self.url)].filter(given,
                    given).size() <= 1'
                - message: reclaimPolicy Delete is only for a claim that fedkeel makes, not for existingClaim or
                    url
                  rule: self.reclaimPolicy == 'Retain' || !(has(self.existingClaim) || has(self.url))
                default:
                  reclaimPolicy: Retain
              aggregator:
                description: The aggregator's pod.
                type: object
                properties:
                  image:
                    description: 'The aggregator''s image. Default: the operator''s own; with a Custom rule or workflow,
                      the learner''s.'
                    maxLength: 512
                    pattern: ^[^\s]*$
                    type: string
                  podTemplate:
                    description: Merged into the aggregator's pod. The container is named aggregator.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  jobLabels:
                    additionalProperties:
                      type: string
                    type: object
                    description: For the aggregator's Job.
                  service:
                    description: A second Service, through which external sites come in. It has no metrics port.
                    type: object
                    properties:
                      type:
                        description: ClusterIP is for a gateway of your own that passes TLS through.
                        enum:
                        - LoadBalancer
                        - NodePort
                        - ClusterIP
                        type: string
                        default: LoadBalancer
                      annotations:
                        additionalProperties:
                          type: string
                        description: For the Service, such as a cloud's settings.
                        type: object
                        default: {}
                  externalAddress:
                    maxLength: 259
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])$|^\[[0-9a-f:]+\]:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])$
                    type: string
                    description: The HOST:PORT that external sites dial.
                  certificateSeconds:
                    maximum: 604800
                    minimum: 4
                    type: integer
                    description: 'Has the aggregator issue certificates of this life. With external sites: a day.'
                x-kubernetes-validations:
                - message: externalAddress has no IPv6 address in its brackets; write one such as [2001:db8::1]:7443
                  rule: '!has(self.externalAddress) || !self.externalAddress.startsWith(''['') || isIP(self.externalAddress.substring(1,
                    self.externalAddress.indexOf('']'')))'
                default:
                  podTemplate: {}
              suspend:
                description: Ends every pod. The run goes on from its last round when unset.
                type: boolean
                default: false
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: When to delete a finished run's Jobs, pods and Service. The results stay.
            required:
            - learner
            x-kubernetes-validations:
            - message: collaborators is required; list the sites, or name a consortium
              rule: has(self.consortium) || has(self.collaborators)
            - message: learner.name is only for a Federation with consortium; remove it
              rule: has(self.consortium) || !has(self.learner.name)
            - message: learner.name is required with consortium; name a learner of the members' site.yaml
              rule: '!has(self.consortium) || has(self.learner.name)'
            - message: 'a site in the cluster needs learner.entrypoint or learner.command; give one, or add external:
                true if the site is a member of the consortium'
              rule: has(self.learner.entrypoint) || has(self.learner.command) || (!has(self.collaborators) || self.collaborators.all(c,
                (has(c.external) && c.external)))
            - message: members come in through the Consortium's Service; remove aggregator.service
              rule: '!has(self.consortium) || !has(self.aggregator.service)'
            - message: with consortium, an external entry is one member; remove its replicas, and list each by name
              rule: '!has(self.consortium) || (!has(self.collaborators) || self.collaborators.all(c, !has(c.replicas)
                || !(has(c.external) && c.external)))'
            - message: members dial the Consortium's address; remove aggregator.externalAddress
              rule: '!has(self.consortium) || !has(self.aggregator.externalAddress)'
            - message: a member is revoked in the Consortium; remove credentialGeneration from collaborators
              rule: '!has(self.consortium) || (!has(self.collaborators) || self.collaborators.all(c, !has(c.credentialGeneration)))'
            - message: rounds is required for training; say how many rounds to train
              rule: 'has(self.rounds) || !((has(self.workflow) ? self.workflow.type : ''Train'') in [''Train'',
                ''BoostedTrees''])'
            - message: statistics have no noise, so epsilon would not hold; remove statistics or privacy
              rule: '!has(self.privacy) || !has(self.statistics)'
            - message: privacy is accounted for the workflow Train alone; remove privacy
              rule: '!has(self.privacy) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Train'''
            - message: workflow Evaluate needs a site that evaluates; give Evaluate to one
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || !((has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'') || self.collaborators.exists(c,
                ''Evaluate'' in c.tasks)'
            - message: the groups need more sites than have both tasks; add sites, or remove a group
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || ([self.collaborators.map(c,
                size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d, self.participation.groups.map(g,
                [1, int(g.fraction * double(d) + 0.000000001)].max()).sum() <= d))'
            - message: no site would train; give Train to a site or to a group
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || ([self.collaborators.map(c,
                size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d, [self.collaborators.map(c,
                ''Train'' in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum() - self.participation.groups.map(c,
                ''Train'' in c.tasks ? 0 : [1, int(c.fraction * double(d) + 0.000000001)].max()).sum()].all(n, n
                != 0)))'
            - message: patience needs a site that evaluates in each round; give Evaluate to one, or remove it
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || (!has(self.evaluation.patience)
                || [self.collaborators.map(c, size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d,
                [self.collaborators.map(c, ''Evaluate'' in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum()
                - self.participation.groups.map(c, ''Evaluate'' in c.tasks ? 0 : [1, int(c.fraction * double(d)
                + 0.000000001)].max()).sum()].all(n, n != 0)))'
            - message: locallyTuned needs a site that both trains and evaluates; give one both tasks, or remove
                it
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || (!self.evaluation.locallyTuned
                || [self.collaborators.map(c, size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d,
                [self.collaborators.map(c, size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum() -
                self.participation.groups.map(c, size(c.tasks) == 2 ? 0 : [1, int(c.fraction * double(d) + 0.000000001)].max()).sum()].all(n,
                n != 0)))'
            - message: minResults is more than the sites that train in a round; lower it, or let more sites train
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || ([self.collaborators.map(c,
                size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d, [self.collaborators.map(c,
                ''Train'' in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum() - self.participation.groups.map(c,
                ''Train'' in c.tasks ? 0 : [1, int(c.fraction * double(d) + 0.000000001)].max()).sum()].all(n, [1,
                int(self.participation.sampleFraction * double(n) + 0.000000001)].max() >= self.participation.minResults)))'
            - message: Krum needs at least 2*byzantine + 3 sites, and selected + byzantine, to train in each round;
                add sites, or lower those
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || (has(self.workflow) ? self.workflow.type : ''Train'') == ''Evaluate'' || (!has(self.aggregation.byzantine)
                || [self.collaborators.map(c, size(c.tasks) == 2 ? (has(c.replicas) ? c.replicas : 1) : 0).sum()].all(d,
                [self.collaborators.map(c, ''Train'' in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum()
                - self.participation.groups.map(c, ''Train'' in c.tasks ? 0 : [1, int(c.fraction * double(d) + 0.000000001)].max()).sum()].all(n,
                [[1, int(self.participation.sampleFraction * double(n) + 0.000000001)].max()].all(k, [self.aggregation].all(a,
                k >= 2 * a.byzantine + 3 && (!has(a.selected) || k >= a.selected + a.byzantine))))))'
            - message: crossSite needs a site that evaluates, and at most 256 sites; or remove it
              rule: '!has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c, has(c.external)
                && c.external)) || !self.evaluation.crossSite || (self.collaborators.exists(c, ''Evaluate'' in c.tasks)
                && self.collaborators.map(c, has(c.replicas) ? c.replicas : 1).sum() <= 256)'
            - message: privacy is accounted for WeightedMean alone; remove aggregation.method
              rule: '!has(self.privacy) || self.privacy.mode == ''Record'' || self.aggregation.method == ''WeightedMean'''
            - message: privacy adds no noise to buffers, so they cannot be combined; remove aggregation.buffers
              rule: '!has(self.privacy) || !has(self.aggregation.buffers) || self.aggregation.buffers == ''Frozen'''
            - message: privacy adds no noise to optimizer state, so it cannot be shared; use Reset or ContinueLocal
              rule: '!has(self.privacy) || self.privacy.mode == ''Record'' || self.learner.optimizerState != ''ContinueGlobal'''
            - message: crossSite sends models with no noise; remove crossSite
              rule: '!has(self.privacy) || self.privacy.mode == ''Record'' || !self.evaluation.crossSite'
            - message: under Central privacy one site must not decide whether another counts; remove deadlineSeconds
                and closeAtFraction
              rule: '!has(self.privacy) || self.privacy.mode != ''Central'' || (!has(self.participation.deadlineSeconds)
                && self.participation.closeAtFraction == 1.0)'
            - message: under Central privacy a round counts whoever was sampled, even nobody; remove minResults
              rule: '!has(self.privacy) || self.privacy.mode != ''Central'' || self.participation.minResults ==
                1'
            - message: Record privacy needs a TorchLearner, which takes the noisy steps; replace learner.command
              rule: '!has(self.privacy) || self.privacy.mode != ''Record'' || !has(self.learner.command)'
            - message: secureAggregation needs at least 3 sites with the task Train, and at least minSites; add
                sites
              rule: '!has(self.secureAggregation) || !has(self.collaborators) || (has(self.consortium) && !self.collaborators.exists(c,
                has(c.external) && c.external)) || self.collaborators.map(c, ''Train'' in c.tasks ? (has(c.replicas)
                ? c.replicas : 1) : 0).sum() >= (has(self.secureAggregation.minSites) ? self.secureAggregation.minSites
                : 3)'
            - message: secureAggregation works for at most 1000 sites with the task Train; use fewer
              rule: '!has(self.secureAggregation) || !has(self.collaborators) || self.collaborators.map(c, ''Train''
                in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum() <= 1000'
            - message: secureAggregation hides the single updates that this rule needs; remove aggregation.method
              rule: '!has(self.secureAggregation) || self.aggregation.method == ''WeightedMean'''
            - message: secureAggregation hides each site's own model, and crossSite hands it round; remove crossSite
              rule: '!has(self.secureAggregation) || !self.evaluation.crossSite'
            - message: secureAggregation adds uploads up, and compressed ones do not add; remove compression.upload
              rule: '!has(self.secureAggregation) || self.compression.upload.codec == ''Lossless'''
            - message: secureAggregation rounds too coarsely for an optimizer's state; use Reset or ContinueLocal
              rule: '!has(self.secureAggregation) || self.learner.optimizerState != ''ContinueGlobal'''
            - message: 'under secureAggregation, remove sampleFraction: it changes the sites from round to round,
                and the difference of two sums would give one away'
              rule: '!has(self.secureAggregation) || self.participation.sampleFraction == 1.0'
            - message: 'under secureAggregation, remove closeAtFraction: it changes the sites from round to round,
                and the difference of two sums would give one away'
              rule: '!has(self.secureAggregation) || self.participation.closeAtFraction == 1.0'
            - message: 'under secureAggregation, remove participation.groups: it changes the sites from round to
                round, and the difference of two sums would give one away'
              rule: '!has(self.secureAggregation) || size(self.participation.groups) == 0'
            - message: only a round of training can be given up; remove abandonRound, and start a new run
              rule: '!has(self.secureAggregation) || !has(self.secureAggregation.abandonRound) || (has(self.workflow)
                ? self.workflow.type : ''Train'') == ''Train'''
            - message: storage.size can grow but not shrink; undo the edit, or change runId too, which starts a
                new run
              rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || !quantity(has(self.storage.size) ? self.storage.size : ''10Gi'').isLessThan(quantity(has(oldSelf.storage.size)
                ? oldSelf.storage.size : ''10Gi''))'
            - message: with a new runId, storage.existingClaim would continue the last run; remove it, or name another
              rule: '!(!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId)))
                || !has(self.storage.existingClaim) || !(has(self.storage.existingClaim) == has(oldSelf.storage.existingClaim)
                && (!has(self.storage.existingClaim) || self.storage.existingClaim == oldSelf.storage.existingClaim))'
            - message: pods needs learner.command, such as [torchrun, train.py]; an entrypoint runs in one process
              rule: has(self.learner.command) || !has(self.collaborators) || self.collaborators.all(c, !has(c.pods))
            - message: the sites have claims already, which adding stateStorage would not change; resize those
              rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || has(oldSelf.learner.stateStorage) || !has(self.learner.stateStorage) || !(self.evaluation.crossSite
                || size(self.learner.localTensors) > 0 || self.learner.optimizerState == ''ContinueLocal'' || has(self.secureAggregation)
                || (has(self.privacy) && self.privacy.mode != ''Central'') || (self.compression.upload.codec !=
                ''Lossless'' && (has(self.compression.errorFeedback) ? self.compression.errorFeedback : self.compression.upload.codec
                != ''EDEN'')))'
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || ((has(self.workflow) ? self.workflow.type : ''Train'') == (has(oldSelf.workflow) ? oldSelf.workflow.type
                : ''Train'') && ((has(self.workflow) ? self.workflow.type : ''Train'') == ''Train'' || self.workflow
                == oldSelf.workflow))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .workflow
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.statistics) == has(oldSelf.statistics) && (!has(self.statistics) || self.statistics
                == oldSelf.statistics))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .statistics
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.seed) == has(oldSelf.seed) && (!has(self.seed) || self.seed == oldSelf.seed))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .seed
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.name) == has(oldSelf.learner.name) && (!has(self.learner.name) || self.learner.name
                == oldSelf.learner.name))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.name
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.entrypoint) == has(oldSelf.learner.entrypoint) && (!has(self.learner.entrypoint)
                || self.learner.entrypoint == oldSelf.learner.entrypoint))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.entrypoint
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.command) == has(oldSelf.learner.command) && (!has(self.learner.command) ||
                self.learner.command == oldSelf.learner.command))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.command
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.code) == has(oldSelf.learner.code) && (!has(self.learner.code) || self.learner.code
                == oldSelf.learner.code))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.code
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.config) == has(oldSelf.learner.config) && (!has(self.learner.config) || self.learner.config
                == oldSelf.learner.config))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.config
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.learningRate) == has(oldSelf.learner.learningRate) && (!has(self.learner.learningRate)
                || self.learner.learningRate == oldSelf.learner.learningRate))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.learningRate
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.schedule) == has(oldSelf.learner.schedule) && (!has(self.learner.schedule)
                || self.learner.schedule == oldSelf.learner.schedule))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.schedule
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.optimizerState) == has(oldSelf.learner.optimizerState) && (!has(self.learner.optimizerState)
                || self.learner.optimizerState == oldSelf.learner.optimizerState))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.optimizerState
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.localTensors) == has(oldSelf.learner.localTensors) && (!has(self.learner.localTensors)
                || self.learner.localTensors == oldSelf.learner.localTensors))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.localTensors
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.learner.maxAttempts) == has(oldSelf.learner.maxAttempts) && (!has(self.learner.maxAttempts)
                || self.learner.maxAttempts == oldSelf.learner.maxAttempts))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.maxAttempts
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (!has(oldSelf.learner.stateStorage) || (has(self.learner.stateStorage) == has(oldSelf.learner.stateStorage)
                && (!has(self.learner.stateStorage) || self.learner.stateStorage == oldSelf.learner.stateStorage)))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .learner.stateStorage
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.consortium) == has(oldSelf.consortium) && (!has(self.consortium) || self.consortium
                == oldSelf.consortium))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .consortium
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (!has(self.collaborators) || !has(oldSelf.collaborators) || self.collaborators.all(new, oldSelf.collaborators.all(old,
                old.name != new.name || (has(new.config) == has(old.config) && (!has(new.config) || new.config ==
                old.config)))))'
              reason: FieldValueForbidden
              message: collaborators[].config cannot change during a run; undo the edit, or change spec.runId too,
                which starts a new run
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.initialModel) == has(oldSelf.initialModel) && (!has(self.initialModel) || self.initialModel
                == oldSelf.initialModel))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .initialModel
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.aggregation.method) == has(oldSelf.aggregation.method) && (!has(self.aggregation.method)
                || self.aggregation.method == oldSelf.aggregation.method) && has(self.aggregation.trimFraction)
                == has(oldSelf.aggregation.trimFraction) && (!has(self.aggregation.trimFraction) || self.aggregation.trimFraction
                == oldSelf.aggregation.trimFraction) && has(self.aggregation.byzantine) == has(oldSelf.aggregation.byzantine)
                && (!has(self.aggregation.byzantine) || self.aggregation.byzantine == oldSelf.aggregation.byzantine)
                && has(self.aggregation.selected) == has(oldSelf.aggregation.selected) && (!has(self.aggregation.selected)
                || self.aggregation.selected == oldSelf.aggregation.selected) && has(self.aggregation.entrypoint)
                == has(oldSelf.aggregation.entrypoint) && (!has(self.aggregation.entrypoint) || self.aggregation.entrypoint
                == oldSelf.aggregation.entrypoint) && has(self.aggregation.optimizer) == has(oldSelf.aggregation.optimizer)
                && (!has(self.aggregation.optimizer) || self.aggregation.optimizer == oldSelf.aggregation.optimizer)
                && (has(self.aggregation.buffers) ? self.aggregation.buffers : (has(self.privacy) ? ''Frozen'' :
                ''Combine'')) == (has(oldSelf.aggregation.buffers) ? oldSelf.aggregation.buffers : (has(oldSelf.privacy)
                ? ''Frozen'' : ''Combine'')))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .aggregation
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.compression) == has(oldSelf.compression) && (!has(self.compression) || self.compression
                == oldSelf.compression))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .compression
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.evaluation.best) == has(oldSelf.evaluation.best) && (!has(self.evaluation.best) ||
                self.evaluation.best == oldSelf.evaluation.best))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .evaluation.best
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.evaluation.everyRounds) == has(oldSelf.evaluation.everyRounds) && (!has(self.evaluation.everyRounds)
                || self.evaluation.everyRounds == oldSelf.evaluation.everyRounds))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .evaluation.everyRounds
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.evaluation.patience) == has(oldSelf.evaluation.patience) && (!has(self.evaluation.patience)
                || self.evaluation.patience == oldSelf.evaluation.patience))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .evaluation.patience
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.evaluation.locallyTuned) == has(oldSelf.evaluation.locallyTuned) && (!has(self.evaluation.locallyTuned)
                || self.evaluation.locallyTuned == oldSelf.evaluation.locallyTuned))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .evaluation.locallyTuned
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.evaluation.crossSite) == has(oldSelf.evaluation.crossSite) && (!has(self.evaluation.crossSite)
                || self.evaluation.crossSite == oldSelf.evaluation.crossSite))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .evaluation.crossSite
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.privacy) == has(oldSelf.privacy) && (!has(self.privacy) || self.privacy == oldSelf.privacy))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .privacy
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.secureAggregation) == has(oldSelf.secureAggregation) && (!has(self.secureAggregation)
                || (has(self.secureAggregation.minSites) == has(oldSelf.secureAggregation.minSites) && (!has(self.secureAggregation.minSites)
                || self.secureAggregation.minSites == oldSelf.secureAggregation.minSites) && has(self.secureAggregation.maxChange)
                == has(oldSelf.secureAggregation.maxChange) && (!has(self.secureAggregation.maxChange) || self.secureAggregation.maxChange
                == oldSelf.secureAggregation.maxChange))))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .secureAggregation
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.storage.storageClassName) == has(oldSelf.storage.storageClassName) && (!has(self.storage.storageClassName)
                || self.storage.storageClassName == oldSelf.storage.storageClassName))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .storage.storageClassName
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.storage.existingClaim) == has(oldSelf.storage.existingClaim) && (!has(self.storage.existingClaim)
                || self.storage.existingClaim == oldSelf.storage.existingClaim))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .storage.existingClaim
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.storage.url) == has(oldSelf.storage.url) && (!has(self.storage.url) || self.storage.url
                == oldSelf.storage.url))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .storage.url
            - rule: '!(has(self.runId) == has(oldSelf.runId) && (!has(self.runId) || self.runId == oldSelf.runId))
                || (has(self.storage.secretName) == has(oldSelf.storage.secretName) && (!has(self.storage.secretName)
                || self.storage.secretName == oldSelf.storage.secretName))'
              reason: FieldValueForbidden
              message: cannot change during a run; undo the edit, or change spec.runId too, which starts a new run
              fieldPath: .storage.secretName
            description: What to train, and where.
          status:
            type: object
            properties:
              phase:
                description: Pending until the initial model is committed.
                enum:
                - Pending
                - Running
                - Suspended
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
                description: Ready, Complete, Failed, Stalled and Degraded.
                items:
                  type: object
                  properties:
                    type:
                      description: 'Ready (the run is as its spec asks: training, suspended or complete), Complete,
                        Failed, Stalled (it cannot go on without a change) or Degraded.'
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
              runId:
                type: string
                description: The spec.runId of the run that this status describes.
              round:
                description: How many rounds are committed.
                type: integer
              secondsPerRound:
                type: number
                description: The median of the last 15 rounds.
              metrics:
                description: The latest metrics, by task.
                type: object
                properties:
                  train:
                    additionalProperties:
                      type: number
                    description: Metrics of the last completed round.
                    type: object
                  evaluate:
                    additionalProperties:
                      type: number
                    description: Metrics of the last model that was scored.
                    type: object
                  answer:
                    additionalProperties:
                      type: number
                    type: object
                    description: Metrics of a Custom workflow's last round.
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
              bestRounded:
                type: string
                description: The best model's score in four digits, for tables.
              epsilon:
                type: number
                description: The privacy spent so far, for spec.privacy.delta. Under Record, the most of any site.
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
                        transfer:
                          type: string
                          description: How far its download or upload is, if that takes long.
                        lastTask:
                          type: string
                          description: The task on which it last reported.
                        lastOutcome:
                          type: string
                          description: How that task ended.
                        problem:
                          type: string
                          description: Why its last task failed.
                        device:
                          type: string
                          description: Where its torch module is, such as cpu or cuda:0.
                        epsilon:
                          type: number
                          description: Under Record privacy, what the site has spent so far.
                      required:
                      - name
                      - connected
                    type: array
                required:
                - total
                - connected
                - sites
              consortium:
                description: 'With spec.consortium: the run''s place there.'
                type: object
                properties:
                  name:
                    description: The Consortium.
                    type: string
                  run:
                    description: The ID by which the members and the gateway know the run.
                    type: string
                  members:
                    items:
                      type: string
                    type: array
                    description: 'If the spec has no external site: the members when the run began.'
                  active:
                    description: Whether the run wants its sites now. If not, they can still approve it.
                    type: boolean
                required:
                - name
                - run
                - active
              approvals:
                items:
                  type: object
                  properties:
                    site:
                      description: The member's name.
                      type: string
                    decision:
                      description: Declined is a person's answer. Refused means that site.yaml rules the run out.
                      enum:
                      - Pending
                      - Approved
                      - Declined
                      - Refused
                      type: string
                    reason:
                      type: string
                      description: The site's own words.
                    hindrance:
                      enum:
                      - NotEnrolled
                      - Offline
                      - Queued
                      type: string
                      description: What else keeps the site away. Queued means that it is busy with other runs.
                    generation:
                      description: The member's generation in the Consortium.
                      type: integer
                    offer:
                      description: The digest of the offer that the decision is about.
                      type: string
                  required:
                  - site
                  - decision
                  - generation
                  - offer
                type: array
                description: 'With spec.consortium: each member''s answer.'
              storage:
                description: Where the results are.
                type: object
                properties:
                  claimName:
                    type: string
                    description: The PersistentVolumeClaim that holds the results.
                  url:
                    type: string
                    description: The prefix that holds them instead.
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
                description: What was found amiss and worked around.
                items:
                  type: string
                type: array
              applied:
                description: The last edit that changed the run. A TTL or a reclaim policy does not.
                type: object
                properties:
                  generation:
                    description: The generation that the aggregator runs.
                    type: integer
                  digest:
                    description: Of the fields whose change restarts the aggregator.
                    type: string
                required:
                - generation
                - digest
            description: How the run stands.
            default:
              phase: Pending
              message: The operator has not seen it yet; is it watching this namespace?
              observedGeneration: 0
