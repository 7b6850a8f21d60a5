"""LlamaIndex and LangChain, with default settings, index a 100 kB document and answer from it.

`ci/retrieval` installs both. The models are pulled from Hugging Face.
"""

import random
import unittest

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.llms.ollama import Ollama
from serving import Server

CHAT_MODEL = "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "hf.co/sentence-transformers/all-MiniLM-L6-v2"
DOCUMENT_BYTES = 100_000
QUESTION = "What is the name of the lighthouse keeper's dog?"
ANSWER = "Biscuit"
SECTION = (
    "The lighthouse stands on a rock at the north end of the bay. The lighthouse keeper lives "
    f"there with a dog. The name of the lighthouse keeper's dog is {ANSWER}. Every evening the "
    f"keeper lights the lamp, and the dog {ANSWER} follows him up the stairs of the lighthouse."
)
# A model this small sometimes misses the answer when it samples at the default temperature.
ATTEMPT_COUNT = 4


def make_document():
    """Returns seeded filler paragraphs, with SECTION in the middle."""
    rng = random.Random(0)
    parts = [
        ["The committee", "The auditor", "The sales team", "A supplier", "The board"],
        ["reviewed", "approved", "postponed", "questioned", "revised"],
        ["the budget", "a contract", "the tax return", "an invoice", "the forecast"],
        ["in March.", "last quarter.", "after a long meeting.", "for the second time."],
    ]
    paragraphs = []
    while sum(map(len, paragraphs)) < DOCUMENT_BYTES:
        paragraphs.append(" ".join(rng.choice(words) for _ in range(8) for words in parts))
    paragraphs.insert(len(paragraphs) // 2, SECTION)
    return "\n\n".join(paragraphs)


class Retrieval(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(Server(thread_count=0))
        cls.url = f"http://127.0.0.1:{cls.server.port}"
        for model in (CHAT_MODEL, EMBEDDING_MODEL):
            cls.server.run("pull", model).check_returncode()

    def assert_answers(self, generate_answer):
        for _ in range(ATTEMPT_COUNT):
            answer = generate_answer()
            print(f"{self.id()}: {answer!r}")
            if ANSWER in answer:
                return
        self.fail(f"no answer contains {ANSWER!r}")

    def test_llama_index(self):
        index = VectorStoreIndex.from_documents(
            [Document(text=make_document())],
            embed_model=OllamaEmbedding(EMBEDDING_MODEL, base_url=self.url),
        )
        self.assertIn(ANSWER, index.as_retriever().retrieve(QUESTION)[0].text)
        engine = index.as_query_engine(llm=Ollama(CHAT_MODEL, base_url=self.url))
        self.assert_answers(lambda: str(engine.query(QUESTION)))

    def test_langchain(self):
        store = InMemoryVectorStore.from_texts(
            RecursiveCharacterTextSplitter().split_text(make_document()),
            OllamaEmbeddings(model=EMBEDDING_MODEL, base_url=self.url),
        )
        chunks = [chunk.page_content for chunk in store.as_retriever().invoke(QUESTION)]
        self.assertIn(ANSWER, chunks[0])
        context = "\n\n".join(reversed(chunks))  # The best match is nearest to the question.
        prompt = f"{context}\n\nAnswer from the text above. {QUESTION}"
        llm = ChatOllama(model=CHAT_MODEL, base_url=self.url)
        self.assert_answers(lambda: llm.invoke(prompt).content)


if __name__ == "__main__":
    unittest.main()
