# Generated from the schema by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: consortiums.fedkeel.io
spec:
  group: fedkeel.io
  scope: Namespaced
  names:
    kind: Consortium
    plural: consortiums
    singular: consortium
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Members
      type: integer
      jsonPath: .status.counts.members
    - name: Enrolled
      type: integer
      jsonPath: .status.counts.enrolled
    - name: Online
      type: integer
      jsonPath: .status.counts.online
    - name: Runs
      type: integer
      jsonPath: .status.counts.runs
    - name: Address
      type: string
      jsonPath: .spec.externalAddress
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
        description: Sites that enrol once, and are then offered every Federation that names this consortium.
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
                maxLength: 40
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
          spec:
            type: object
            properties:
              members:
                description: The sites that can enrol. Removing one revokes it.
                items:
                  type: object
                  properties:
                    name:
                      description: The site's name.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    credentialGeneration:
                      description: Raising it revokes the site's invites and its key.
                      maximum: 1073741824
                      minimum: 1
                      type: integer
                      default: 1
                  required:
                  - name
                  x-kubernetes-validations:
                  - message: credentialGeneration cannot go down, because a revocation is never undone; keep it
                    rule: self.credentialGeneration >= oldSelf.credentialGeneration
                maxItems: 100
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              externalAddress:
                maxLength: 230
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])$|^\[[0-9a-f:]+\]:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])$
                type: string
                description: The HOST:PORT that members dial. It may be added once a load balancer has an address.
              service:
                description: The Service through which members come in.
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
                default:
                  type: LoadBalancer
                  annotations: {}
              ca:
                description: 'A CA of your own. Default: the operator makes one.'
                type: object
                properties:
                  secretName:
                    description: A Secret in this namespace with the CA's tls.crt and tls.key, as cert-manager writes
                      it.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - secretName
              gateway:
                description: The gateway's pod.
                type: object
                properties:
                  image:
                    description: 'The gateway''s image. Default: the operator''s own.'
                    maxLength: 512
                    pattern: ^[^\s]*$
                    type: string
                  podTemplate:
                    description: Merged into the gateway's pod. The container is named gateway.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                default:
                  podTemplate: {}
            required:
            - members
            x-kubernetes-validations:
            - message: externalAddress has no IPv6 address in its brackets; write one such as [2001:db8::1]:7443
              rule: '!has(self.externalAddress) || !self.externalAddress.startsWith(''['') || isIP(self.externalAddress.substring(1,
                self.externalAddress.indexOf('']'')))'
            description: The members, and their way in.
          status:
            type: object
            properties:
              message:
                description: How the consortium stands, or what it is waiting for.
                type: string
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              conditions:
                description: Ready and Synced.
                items:
                  type: object
                  properties:
                    type:
                      description: Ready (members can enrol and are offered runs), or Synced (the gateway knows
                        the current members, and refuses every revoked key).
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
              counts:
                description: Totals over the members.
                type: object
                properties:
                  members:
                    description: How many members there are.
                    type: integer
                  enrolled:
                    description: How many of them have enrolled.
                    type: integer
                  online:
                    description: How many of them are online.
                    type: integer
                  runs:
                    description: How many unfinished Federations are offered.
                    type: integer
                required:
                - members
                - enrolled
                - online
                - runs
              members:
                description: The members, by name.
                items:
                  type: object
                  properties:
                    name:
                      description: The site's name.
                      type: string
                    generation:
                      description: It rises each time that the member is revoked or removed.
                      type: integer
                    enrolled:
                      description: Whether the roster has the site's key.
                      type: boolean
                    online:
                      description: Whether the site was calling when the gateway last reported.
                      type: boolean
                    version:
                      type: string
                      description: The fedkeel release that the site last ran.
                    decisions:
                      additionalProperties:
                        enum:
                        - Pending
                        - Approved
                        - Declined
                        - Refused
                        type: string
                      description: By Federation, its answers to the first 50 runs it is offered.
                      type: object
                  required:
                  - name
                  - generation
                  - enrolled
                  - online
                type: array
            description: How the members stand.
            default:
              message: The operator has not seen it yet; is it watching this namespace?
              observedGeneration: 0
