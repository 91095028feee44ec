//! Downbeat's built-in runner for Serverless Workflow documents.
