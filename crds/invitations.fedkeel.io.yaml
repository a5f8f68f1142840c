# Generated from the schema by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: invitations.fedkeel.io
spec:
  group: fedkeel.io
  scope: Namespaced
  names:
    kind: Invitation
    plural: invitations
    singular: invitation
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Consortium
      type: string
      jsonPath: .spec.consortium
    - name: Member
      type: string
      jsonPath: .spec.member
    - name: Expires
      type: string
      jsonPath: .spec.expiresAt
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The public part of one invite to a consortium. `kubectl fedkeel invite` creates it.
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
          spec:
            type: object
            properties:
              consortium:
                description: A Consortium in this namespace.
                maxLength: 40
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                type: string
              member:
                description: The site to invite.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              generation:
                description: The member's generation, from the Consortium's status.
                minimum: 1
                type: integer
              publicKey:
                description: The invite's P-256 key, as DER in hexadecimal.
                maxLength: 256
                pattern: ^([0-9a-f]{2})+$
                type: string
              expiresAt:
                description: 'When the invite expires: in at most 30 days.'
                format: date-time
                type: string
            required:
            - consortium
            - member
            - generation
            - publicKey
            - expiresAt
            x-kubernetes-validations:
            - message: an Invitation cannot change; delete it, and invite again
              rule: self == oldSelf
            description: Who is invited, and with which key.
          status:
            type: object
            properties:
              certificate:
                type: string
                description: The certificate for the invite's key.
              authority:
                type: string
                description: The consortium's CA.
              address:
                type: string
                description: The consortium's address.
              consortiumKey:
                type: string
                description: The public key that signs the operator's messages.
              refusal:
                type: string
                description: Why there is no certificate.
            description: The operator's answer.
