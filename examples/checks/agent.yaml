# Probes an OpenAI-compatible server beside the job "rl-rollouts", while that job has a rank on this node.
checks:
  tolerated_failure_rate: 0.02
  endpoints:
    - name: rollout-server
      job: rl-rollouts
      url: http://127.0.0.1:8000/v1/chat/completions
      every_seconds: 60
      openai:
        model: policy
        prompt: 'Answer in JSON, with "sentiment" and a "confidence" from 0.0 to 1.0: The film was great.'
        structured_output: true  # the server gets the schema; turn it off to test what the model writes by itself
      body:
        temperature: 0
      schema:
        type: object
        required: [sentiment, confidence]
        properties:
          sentiment: {enum: [positive, negative, neutral]}
          confidence: {type: number, minimum: 0, maximum: 1}
